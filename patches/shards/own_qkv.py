"""Runs self-attention whose queries, keys and values are formed by a user's or a framework's code.

Such code may order the rows of `linear_qkv` in its own way, or normalize over all heads. So it is
built and run as on one rank: `linear_qkv` gathers its output, and each rank keeps its own heads of
the result. The two linears and the core attention are split as usual.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, cast

import torch
from megatron.core.transformer.attention import Attention, SelfAttention
from megatron.core.transformer.spec_utils import ModuleSpec, build_module
from megatron.core.transformer.utils import make_sharded_tensors_for_checkpoint
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.nn import Module

from mindspeed_tp.collectives import functions
from mindspeed_tp.layers import one_rank, parameters
from mindspeed_tp.layers.attention import own_columns
from mindspeed_tp.layers.one_rank import ONE_RANK
from mindspeed_tp.layers.shard_spec import ShardSpec, columns, rows
from mindspeed_tp.layers.state import decision_of
from mindspeed_tp.layout import HeadLayout, axes, refusals
from mindspeed_tp.layout.decision import Unaligned
from mindspeed_tp.layout.planner import split_width
from mindspeed_tp_patches.engine import Call, patch, temporary
from mindspeed_tp_patches.policy import decisions, modules, own_attention, specs
from mindspeed_tp_patches.shards import attention_parts

_SPLIT_PARTS = ("linear_qkv", "core_attention", "linear_proj")


@patch(
    "megatron.core.transformer.spec_utils:build_module",
    reason="A subclass of attention has code of its own before and after the patched constructor.",
)
def build_subclass(call: Call, spec_or_module: object) -> object:
    kind, options = specs.class_in(spec_or_module), call.kwargs
    submodules = getattr(spec_or_module, "submodules", None) or options.get("submodules")
    if isinstance(kind, type) and issubclass(kind, SelfAttention) and "config" in options:
        group = modules.tp_group_of(options.get("pg_collection"))
        decision = decisions.decision_of_attention(options["config"], group)
        if group and decision and own_attention.needs_all_heads(kind, submodules, decision):
            return _build(call, kind, submodules, group, decision)
    built = call()
    if isinstance(built, Attention) and (decision := decision_of(built)):
        own_attention.check_norms(built, decision)
        own_attention.check_added_linears(built, decision)
    return built


def _build(
    call: Call, kind: type, submodules: Any, group: ProcessGroup, decision: Unaligned
) -> SelfAttention:
    options, params = dict(call.kwargs), getattr(call.argument("spec_or_module"), "params", {})
    if groups := options.get("pg_collection"):
        options["pg_collection"] = _with_tp(groups, ONE_RANK)
    build_part = partial(_split, submodules, group, decision)
    parts = {name: specs.built_by(partial(build_part, name)) for name in _SPLIT_PARTS}
    options["submodules"] = replace(submodules, **parts)
    with one_rank.as_default(ONE_RANK, options["config"]):
        module = call.original(ModuleSpec(kind, params), *call.args[1:], **options)
    module.pg_collection = _with_tp(module.pg_collection, group)
    module.tp_group, module.world_size = group, group.size()
    module.config.tensor_model_parallel_size = group.size()  # It may be a copy.
    decision = decisions.for_heads_of(module.config, decision)
    attention_parts.finish(module, decision)
    _replicate_other_parts(module, decision)
    module.get_query_key_value_tensors = partial(_own_heads, module)
    return module


def _with_tp(groups: Any, group: ProcessGroup) -> Any:
    groups = copy.copy(groups)
    groups.tp = group
    return groups


def _split(
    submodules: Any,
    group: ProcessGroup,
    decision: Unaligned,
    name: str,
    /,
    *sizes: int,
    **options: Any,
) -> Module:
    """Builds one of the split parts on the true group, from the arguments for one rank."""
    config = options["config"]
    with one_rank.as_default(group, config):
        decision = decisions.for_heads_of(config, decision)
        if name == "core_attention":
            options["pg_collection"] = _with_tp(options["pg_collection"], group)
            spec = attention_parts.core_attention(submodules.core_attention, config, decision)
            return build_module(spec, *sizes, **options)
        heads = decision.layout.attention
        if name == "linear_proj":
            shard_spec = columns(heads.features(sizes[0] // heads.heads.total))
        elif sizes[1] == heads.qkv.total:
            shard_spec = ShardSpec(0, heads.qkv_ranges)
        else:
            shard_spec = rows(split_width(sizes[1], group.size(), decision.unit, decision.block))
        unaligned = specs.with_unaligned_linears(
            submodules, decision, axes.HEADS, {name: shard_spec}
        )
        return build_module(getattr(unaligned, name), *sizes, **options | {"tp_group": group})


def _replicate_other_parts(module: SelfAttention, decision: Unaligned) -> None:
    """They were built whole, but may describe their parameters as one rank's shards."""
    for name, part in module.named_modules():
        if not name or name.partition(".")[0] in _SPLIT_PARTS:
            continue
        if parameters.weight_spec(part):
            raise specs.foreign_layer(name, type(part), decision.reasons)
        parameters.register(part, {})
        for parameter in part.parameters(recurse=False):
            vars(parameter)["tensor_model_parallel"] = False
        if hasattr(part, "sharded_state_dict"):
            vars(part)["sharded_state_dict"] = partial(_save_whole, part, module)


def _save_whole(
    part: Module,
    module: SelfAttention,
    prefix: str = "",
    sharded_offsets: tuple = (),
    metadata: dict | None = None,
) -> dict[str, Any]:
    groups = {"tp_group": module.tp_group, "dp_cp_group": (metadata or {}).get("dp_cp_group")}
    state = part.state_dict(keep_vars=True)
    return make_sharded_tensors_for_checkpoint(state, prefix, {}, sharded_offsets, **groups)


class _Gathered(Module):
    """Takes the place of `linear_qkv`, or of an adapter around it, and returns all of its rows."""

    def __init__(self, module: SelfAttention) -> None:
        super().__init__()
        self.linear, self.config, self.group = module.linear_qkv, module.config, module.tp_group
        self.spec = next(filter(None, map(_split_by_rows, self.linear.modules())))

    def forward(self, hidden_states: Tensor) -> tuple[Tensor, Tensor | None]:
        """Maps `[tokens, batch, hidden]` to `[sequence, batch, all rows]`."""
        with one_rank.as_default(self.group, self.config):
            own, bias = self.linear(hidden_states)
        fused = functions.gather(own, self.spec.split, self.group, dim=-1, sum_gradients=True)
        if node := cast(Any, fused.grad_fn):
            node.metadata[_Gathered] = True
        if self.spec.is_consecutive:
            return fused, bias
        runs = [run for of_rank in self.spec.ranges for run in of_rank]
        pieces = dict(zip(runs, fused.split([len(run) for run in runs], dim=-1), strict=True))
        return torch.cat(
            [pieces[run] for run in sorted(runs, key=lambda run: run.start)], dim=-1
        ), bias


def _split_by_rows(layer: Module) -> ShardSpec | None:
    spec = parameters.weight_spec(layer)
    return spec if spec and spec.axis == axes.HEADS else None


def _own_heads(
    module: SelfAttention, hidden_states: Tensor, *args: Any, **kwargs: Any
) -> tuple[Tensor, ...]:
    """Returns Q, K, V and any gate as `[sequence, batch, own heads or KV groups, size]`."""
    decision, group = decision_of(module), module.tp_group
    assert decision is not None
    heads = decision.layout.attention
    as_on_one_rank = {
        "linear_qkv": _Gathered(module),
        "pg_collection": _with_tp(module.pg_collection, ONE_RANK),
        "tp_group": ONE_RANK,
        "world_size": 1,
        "num_attention_heads_per_partition": heads.heads.total,
        "num_query_groups_per_partition": heads.groups,
    }
    method: Callable[..., Any] = type(module).get_query_key_value_tensors
    with (
        one_rank.as_default(ONE_RANK, module.config),
        temporary.attributes(module, **as_on_one_rank),
    ):
        whole = method(module, hidden_states, *args, **kwargs)
    counts = heads.heads.total, heads.groups, heads.groups, heads.heads.total
    if not (_are_by_head(whole, counts) and _sum_gradients_later(whole, hidden_states)):
        raise refusals.refusal("own_qkv", decision.reasons, f"attention={type(module).__name__}")
    return _narrowed(whole, heads, group.rank())


def _are_by_head(tensors: tuple[Any, ...], counts: tuple[int, ...]) -> bool:
    found = tuple(torch.is_tensor(each) and each.dim() == 4 and each.size(2) for each in tensors)
    return found in (counts[:3], counts)


def _sum_gradients_later(outputs: tuple[Tensor, ...], hidden_states: Tensor) -> bool:
    """Marks the parameters between `linear_qkv` and `outputs` for Megatron's sum over the ranks.

    Each rank has their gradient only from its own heads. Returns False if the outputs also depend
    on the input in another way, since nothing would sum that part of its gradient.
    """
    waiting, seen = [each.grad_fn for each in outputs], set()
    while waiting:
        node: Any = waiting.pop()
        if node is None or node in seen or _Gathered in node.metadata:
            continue
        leaf = getattr(node, "variable", None)
        if node is hidden_states.grad_fn or leaf is hidden_states:
            return False
        if leaf is not None:
            leaf.sum_gradients_across_tp_domain = True
            leaf.average_gradients_across_tp_domain = False
        seen.add(node)
        waiting += (earlier for earlier, _ in node.next_functions)
    return True


def _narrowed(whole: tuple[Tensor, ...], heads: HeadLayout, rank: int) -> tuple[Tensor, ...]:
    """Copies this rank's heads, so that attention keeps no others for its backward pass."""
    own = heads.heads_by_rank[rank]
    runs = own, heads.groups_of(own), heads.groups_of(own), own
    query, key, value, *gates = (
        each[:, :, run.start : run.stop].clone(memory_format=torch.contiguous_format)
        for each, run in zip(whole, runs, strict=False)
    )
    return query, key, value, *(own_columns(gate, heads, rank) for gate in gates)
