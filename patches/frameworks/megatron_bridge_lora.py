"""Patches Megatron-Bridge's LoRA, which needs equal shards of both factors and of the LoRA rank.

Here one factor has its base layer's shards, and every rank has the other whole. Checkpoints have
the same tensors either way.
"""

from __future__ import annotations

import inspect
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import tensor_parallel
from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory
from megatron.core.transformer.moe.router import Router
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.nn import Module

from mindspeed_tp import sharding
from mindspeed_tp.layers import one_rank, parameters
from mindspeed_tp.layers.checkpoints import ShardPieces
from mindspeed_tp.layers.shard_spec import ShardSpec
from mindspeed_tp.layers.sharded import nominal_sizes
from mindspeed_tp.layout import refusals
from mindspeed_tp.layout.reasons import Reasons
from mindspeed_tp.sharding import factors
from mindspeed_tp.sharding.factors import WholeFactor
from mindspeed_tp_patches.engine import Call, patch, temporary
from mindspeed_tp_patches.frameworks.experts import counts_of
from mindspeed_tp_patches.shards.expert_counts import NUMBERING

PEFT = "megatron.bridge.peft"
ADAPTER = f"{PEFT}.utils:ParallelLinearAdapter"
EXPORTER = "megatron.bridge.models.conversion.peft_bridge:MegatronPeftBridge"
RANK_BY_RANK = (
    "It takes a gathered factor to have each rank's sections, such as gate and up, in turn."
)
COUNTED_AGAIN = "The gradients' norm counts an adapter that experts share on each of their ranks."
OTHERS = "Refuses other adapters on uneven shards."

#: The layer that is being given an adapter.
_base: ContextVar[Any] = ContextVar("base", default=None)


@patch(f"{PEFT}.lora:LoRA.transform", reason="Its adapters are told sizes, but not their layer.")
def adapt(call: Call, lora: object, module: Module) -> Module:
    with temporary.value(_base, module):
        return call()


@patch(f"{PEFT}.adapter_wrapper:AdapterWrapper.__init__", reason=OTHERS)
def wrap(call: Call, wrapper: Module, to_wrap: Module, adapter: Module) -> None:
    spec = parameters.unless_stock(parameters.weight_spec(to_wrap))
    if spec and not _has_our_factors(adapter):
        raise _refusal(spec, type(wrapper).__name__)
    call()


@patch(f"{PEFT}.utils:SharedOuterGroupedExpertAdapter.__init__", reason=OTHERS)
@patch(f"{PEFT}.utils:GroupedExpertLinearAdapter.__init__", reason=OTHERS)
def build_for_each_expert(call: Call, adapter: Module) -> None:
    if spec := parameters.unless_stock(parameters.weight_spec(_base.get())):
        raise _refusal(spec, type(adapter).__name__)
    if _base.get() is not None and (counts := counts_of(_base.get().config)):
        raise refusals.refusal("other_adapters", Reasons.of_shards(counts), type(adapter).__name__)
    call()


def _refusal(spec: ShardSpec, name: str) -> Exception:
    return refusals.refusal("other_adapters", Reasons.of_shards(spec.split), name)


def _has_our_factors(adapter: Module) -> bool:
    return any(isinstance(part, WholeFactor) for part in adapter.children())


@patch(f"{ADAPTER}.__init__", reason="It builds the factors from sizes, and so as equal shards.")
def build_adapter(
    call: Call,
    adapter: Any,
    in_features: int,
    out_features: int,
    dim: int,
    alpha: float | None,
    column_init_method: str,
    row_init_method: str,
) -> None:
    base = _base.get()
    spec, group = parameters.weight_spec(base), _group_for_our_factors(base, dim)
    if group is None:
        return call()
    nominal = nominal_sizes(group.size(), in_features=1, out_features=1, dim=1)
    call(**nominal, column_init_method="zero", row_init_method="zero")

    adapter.dim, adapter.alpha = dim, dim if alpha is None else alpha
    like_base = partial(sharding.linear_like, base, init_method=lambda _: None, shared=True)
    if spec and spec.dim == 1:
        in_features, adapter.linear_in = spec.split.total, like_base(output_size=dim)
    else:
        adapter.linear_in = WholeFactor(base, in_features, dim, group)
    if spec and spec.dim == 0:
        out_features, adapter.linear_out = spec.split.total, like_base(input_size=dim)
    else:
        adapter.linear_out = WholeFactor(base, dim, out_features, group)
    if spec and (spec.dim == 1) == (adapter.dropout_position == "pre"):
        adapter.dropout = factors.dropout_on_shards(base, adapter.dropout)
    _draw(adapter, adapter.linear_in, column_init_method, (dim, in_features))
    _draw(adapter, adapter.linear_out, row_init_method, (out_features, dim))

    # The split factor communicates as its base does, on rows that are only `dim` wide.
    adapter.disable_sequence_parallel_comm = True
    adapter.sequence_parallel_input_regather = adapter.use_a2a = False
    if getattr(base, "return_layernorm_output_gathered", False):
        base.return_layernorm_output_gathered = False
    if adapter._uses_grouped_expert_sharding():
        adapter._register_shared_expert_grad_sync_hooks()
    return None


def _group_for_our_factors(base: Any, dim: int) -> ProcessGroup | None:
    """Returns the group for our own factors, or None if Megatron-Bridge's are correct."""
    if isinstance(base, Router):  # Its factors would gather the features of different tokens.
        group, needs_ours = base.tp_group, base.config.sequence_parallel
    elif spec := parameters.weight_spec(base):
        group, needs_ours = spec.group, not spec.is_stock
    else:
        return None
    return group if group.size() > 1 and (needs_ours or dim % group.size()) else None


def _draw(adapter: Any, factor: Any, method: str, shape: tuple[int, int]) -> None:
    """Initialises the whole factor as at TP=1, and keeps this rank's shard."""
    draw = adapter._get_init_fn(method, **_fans(adapter, shape))
    if adapter.config.use_cpu_initialization:
        draw(whole := torch.empty(shape, dtype=torch.float32))
    else:
        stream = [tensor_parallel.get_expert_parallel_rng_tracker_name()] * adapter.is_expert
        with tensor_parallel.get_cuda_rng_tracker().fork(*stream):
            draw(whole := factor.weight.new_empty(shape))
    factors.copy_from_first_rank(factor.weight, whole, adapter.tp_group)


def _fans(adapter: Any, shape: tuple[int, int]) -> dict[str, int]:
    """Megatron-Bridge 0.5 takes none, and goes by the tensor."""
    takes_them = "fan_in" in inspect.signature(adapter._get_init_fn).parameters
    return {"fan_in": shape[1], "fan_out": shape[0]} if takes_them else {}


@patch(
    f"{ADAPTER}._register_shared_expert_grad_sync_hooks",
    reason="In 0.5, each rank draws other factors. Its hooks miss a fused gradient. "
    + COUNTED_AGAIN,
)
def share_among_experts(call: Call, adapter: Any) -> None:
    call()
    if adapter.ep_group is None or adapter.ep_group.size() == 1:
        return
    for factor in adapter.linear_in, adapter.linear_out:
        first = factor.weight.detach().cuda()
        dist.broadcast(first, group_src=0, group=adapter.ep_group)
        factor.weight.data.copy_(first)
        factor.gradient_accumulation_fusion = False
        _count_once(factor.weight, adapter.ep_group)


@patch(
    f"{PEFT}.utils:mark_expert_parallel_replicated",
    if_present=True,
    reason=COUNTED_AGAIN,
)
def count_once(call: Call, weight: Tensor, ep_group: ProcessGroup | None) -> None:
    call()
    _count_once(weight, ep_group)


def _count_once(weight: Tensor, ep_group: ProcessGroup | None) -> None:
    """Megatron leaves a `shared` parameter out of the norm, as it does a tied embedding's copy."""
    if ep_group is not None and ep_group.rank() > 0:
        vars(weight)["shared"] = True


@patch(f"{ADAPTER}._apply_expert_axis_factory", reason="It places an expert's shard as equal.")
def skip_uneven_shard(call: Call, adapter: Any, sharded_tensor: ShardedTensor) -> object:
    is_uneven = parameters.uneven_spec_of(sharded_tensor.data)
    return sharded_tensor if is_uneven else call()  # `describe_adapter` places an uneven one.


@patch(f"{ADAPTER}.sharded_state_dict", reason="It stores a shared adapter once for each expert.")
def describe_adapter(call: Call, adapter: Any, prefix: str, sharded_offsets: tuple) -> dict:
    entries = call()
    by_expert = not adapter.use_legacy_shared_expert_adapter_checkpoint
    if not (by_expert and _has_our_factors(adapter) and adapter._uses_grouped_expert_sharding()):
        return entries
    _, first, experts = adapter._expert_axis_info(sharded_offsets)
    layers = tuple(count for _, _, count in sharded_offsets)
    layer = tuple(index for _, index, _ in sharded_offsets)
    for name in ("linear_in", "linear_out"):
        if spec := parameters.weight_spec(factor := getattr(adapter, name)):
            key = f"{prefix}{name}.weight"
            places = [
                ShardPieces(spec, (*layers, experts), (*layer, expert))
                for expert in range(first, first + adapter.local_experts_per_rank())
            ]
            build, merge = partial(_for_each, places), partial(_mean_of, places)
            replica = entries[key].replica_id
            entries[key] = ShardedTensorFactory(key, factor.weight, build, merge, replica)
    return entries


def _for_each(places: list[ShardPieces], *arguments: Any) -> list[ShardedTensor]:
    return [piece for place in places for piece in place(*arguments)]


def _mean_of(places: list[ShardPieces], pieces: list[Tensor]) -> Tensor:
    runs = len(places[0].spec.own)
    copies = [place.merge(pieces[n * runs : (n + 1) * runs]) for n, place in enumerate(places)]
    return torch.stack(copies).mean(dim=0)


@patch(f"{EXPORTER}.materialize_adapter_weights", reason="Records the order of the gathered rows.")
def gather_adapter(call: Call, bridge: Any, adapter_tasks: list[Any]) -> object:
    gathered = call()
    specs = (getattr(t.linear_out_task.mapping, "mindspeed_tp_spec", None) for t in adapter_tasks)
    bridge.mindspeed_tp_in_whole_order = any(specs)
    return gathered


@patch(f"{EXPORTER}._merge_lora_adapter_weights", reason=RANK_BY_RANK)
@patch(f"{EXPORTER}._get_fused_adapter_linear_out_slices", reason=RANK_BY_RANK)
def split_sections(call: Call, bridge: object) -> object:
    if not getattr(bridge, "mindspeed_tp_in_whole_order", False):
        return call()
    with one_rank.as_default(one_rank.ONE_RANK):
        return call()


@patch(f"{ADAPTER}.local_experts_per_rank", reason=NUMBERING)
def count_experts(call: Call, adapter: Any) -> int:
    counts = counts_of(adapter.config)
    return counts.sizes[adapter.ep_group.rank()] if counts else call()


@patch(f"{ADAPTER}._expert_axis_info", reason=NUMBERING)
def first_expert(call: Call, adapter: Any, sharded_offsets: tuple) -> tuple[int, int, int]:
    if (counts := counts_of(adapter.config)) is None:
        return call()
    return len(sharded_offsets), counts.starts[adapter.ep_group.rank()], counts.total


@patch(f"{EXPORTER}._select_expert_adapter_weight", reason=NUMBERING)
def select_expert(
    call: Call, bridge: object, weight: Tensor, gathered: list[Tensor] | None, num_experts: int
) -> Tensor:
    """Experts that do not divide can only share one adapter, which all ranks have alike."""
    return weight if gathered and num_experts % len(gathered) else call()
