"""Builds self, cross and latent attention with shards that are split by head."""

from __future__ import annotations

import os
from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import replace
from functools import partial

from megatron.core.extensions import transformer_engine as te
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.attention import Attention, CrossAttention
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.spec_utils import ModuleSpec
from torch import Tensor
from torch.distributed import ProcessGroup

from mindspeed_tp.backends.libraries import has_te
from mindspeed_tp.collectives.history import registry_of
from mindspeed_tp.layers.attention import UnalignedDotProductAttention
from mindspeed_tp.layers.checkpoints import placed_afterwards
from mindspeed_tp.layers.mask_rules import LocalRules, TECrossRules, TERules
from mindspeed_tp.layers.sharded import SpecOrMaker
from mindspeed_tp.layers.state import state_of
from mindspeed_tp.layout import HeadLayout, Split, axes, refusals
from mindspeed_tp.layout.decision import Unaligned
from mindspeed_tp.layout.split_registry import FeatureKind, FeatureSplit
from mindspeed_tp.ops.attention.assembly import assembled
from mindspeed_tp.ops.user_code import is_user_code
from mindspeed_tp_patches.engine import Call, patch, temporary, versions
from mindspeed_tp_patches.policy import decisions, modules, own_attention, specs
from mindspeed_tp_patches.policy.job import extras_of
from mindspeed_tp_patches.shards import own_core
from mindspeed_tp_patches.stand_ins import absent

STOCK = "megatron.core.transformer.attention"

#: The attention that `build_by_head` is building.
_by_head: ContextVar[Attention | None] = ContextVar("by_head", default=None)


def decision_by_head(call: Call, module: Attention) -> Unaligned | None:
    """Returns the decision for an attention's constructor, or None if it keeps stock's split."""
    group = modules.tp_group_of(call.argument("pg_collection"))
    decision = decisions.decision_of_attention(call.argument("config"), group)
    stock, submodules = call.target.owner, call.argument("submodules")
    if decision and own_attention.keeps_stock_split(module, stock, submodules, decision):
        return None
    return decision


@patch(f"{STOCK}:Attention.__init__", reason="A subclass may call it and skip the patched classes.")
def build_base(
    call: Call,
    module: Attention,
    config: TransformerConfig,
    pg_collection: ProcessGroupCollection | None,
) -> None:
    if _by_head.get() is not module:
        decision = decisions.decision_of_attention(config, modules.tp_group_of(pg_collection))
        if decision:
            own_attention.require_stock_split(module, decision)
    call()


@patch(f"{STOCK}:divide", only_here=True, reason="It asserts that the heads divide.")
def count_heads(call: Call, numerator: int, denominator: int) -> int:
    """Returns a nominal count, rounded up. `build_by_head` then sets the rank's true counts."""
    return call() if _by_head.get() is None else -(-numerator // denominator)


def build_by_head(
    call: Call, module: Attention, decision: Unaligned, linears: Mapping[str, SpecOrMaker]
) -> None:
    """Runs stock's constructor on the true config. `linears` has each linear's spec, by name."""
    config, submodules = call.argument("config"), call.argument("submodules")
    heads = decision.layout.attention
    own_attention.check_norms(submodules, decision)
    is_cross = isinstance(module, CrossAttention)
    core = core_attention(submodules.core_attention, config, decision, is_cross)
    submodules = specs.with_unaligned_linears(submodules, decision, axes.HEADS, linears)
    with temporary.value(_by_head, module), decisions.constructing(decision):
        call(submodules=replace(submodules, core_attention=core))
    own_attention.check_norms(module, decision)

    # With fewer groups than ranks, stock gives the core attention a config with more groups.
    if own_attention.is_replaced(submodules.core_attention):
        for part in module.core_attention.modules():
            if hasattr(part, "config"):
                part.config = config
    finish(module, decision)
    inner = linears.keys() - {"linear_qkv", "linear_proj"}
    if heads.splits_heads and inner:  # Stock's code reads their outputs as whole heads.
        splits = {name: getattr(module, name).shard_spec.split for name in inner}
        state_of(module).gathered_linears = splits
        module.register_forward_pre_hook(partial(_gather_outputs, heads))


def finish(module: Attention, decision: Unaligned) -> None:
    """Tells a newly built attention its decision, and this rank's true numbers of heads."""
    heads, projection = decision.layout.attention, module.linear_proj.shard_spec
    if extras_of(module.config).alibi:
        module.core_attention.use_alibi()
    state_of(module).decision, rank = decision, projection.group.rank()
    registry_of(projection.group).record(FeatureSplit(projection.split, FeatureKind.INNER))
    module.num_attention_heads_per_partition = len(heads.heads_by_rank[rank])
    module.num_query_groups_per_partition = len(heads.kv_parts[rank])
    if is_user_code(describe := type(module).sharded_state_dict):
        module.sharded_state_dict = partial(placed_afterwards, describe, module)


def _gather_outputs(heads: HeadLayout, module: Attention, inputs: object) -> None:
    """Re-adds the hooks that gather whole heads, so that they run after any user's hooks."""
    state, group = state_of(module), module.pg_collection.tp
    for hook in state.gather_hooks:
        hook.remove()
    state.gather_hooks = [
        getattr(module, name).register_forward_hook(partial(_whole_head, heads, split, group))
        for name, split in state.gathered_linears.items()
    ]


def _whole_head(
    heads: HeadLayout,
    split: Split,
    group: ProcessGroup,
    linear: object,
    inputs: object,
    outputs: tuple[Tensor, None],
) -> tuple[Tensor, None]:
    def needed_by(rank: int) -> list[range]:
        return [heads.head_features(rank, split.total)]

    return assembled(outputs[0], split, needed_by, group)[0], outputs[1]


def core_attention(
    spec: object, config: TransformerConfig, decision: Unaligned, is_cross: bool = False
) -> object:
    """Returns the spec of a core attention that does the work of `spec` on this rank's heads."""
    asked_for = specs.class_in(spec)
    if decision.layout.attention.splits_heads and config.softmax_type == "learnable":
        raise refusals.refusal("sinks_in_head_groups", decision.reasons)
    if own_attention.takes_any_heads(asked_for):
        return spec
    if not own_attention.is_replaced(spec):
        return specs.built_by(partial(own_core.build, spec, config, decision))
    kind: type = UnalignedDotProductAttention
    rules: object = TECrossRules if is_cross else TERules
    if asked_for is DotProductAttention:
        rules = partial(LocalRules, window_replaces_mask=versions.WINDOW_REPLACES_MASK.hold())
    elif has_te() and asked_for is te.TEDotProductAttention:
        if decision.keeps_te and (option := _unsupported_by_te(config)):
            absent.record(f"torch's attention, for {option}")
        elif decision.keeps_te:
            from mindspeed_tp.layers.te.attention import UnalignedTEDotProductAttention

            kind = UnalignedTEDotProductAttention
    options = {"layout": decision.layout, "rules": rules, "reasons": decision.reasons}
    if cap := _soft_cap(config):
        if extras_of(config).alibi or config.softmax_type != "vanilla":
            raise refusals.refusal("soft_cap", decision.reasons)
        options["soft_cap"] = cap
    return ModuleSpec(kind, params=getattr(spec, "params", {}) | options)


def _soft_cap(config: TransformerConfig) -> float | None:
    of_megatron = getattr(config, "attn_logit_softcapping", None)
    return extras_of(config).attn_logit_softcapping or of_megatron


def _unsupported_by_te(config: TransformerConfig) -> str | None:
    """Returns an enabled option that TE's attention refuses or is untested with, or None."""
    backend, is_half = config.attention_backend.name, config.params_dtype.itemsize == 2
    may_vary = os.getenv("NVTE_ALLOW_NONDETERMINISTIC_ALGO", "1") != "0"
    has_sinks = config.softmax_type != "vanilla"
    options = {
        "ALiBi": extras_of(config).alibi,
        "capped logits": _soft_cap(config),
        "context parallelism": config.context_parallel_size > 1,
        "deterministic_mode": config.deterministic_mode and may_vary,
        f"attention_backend={backend}": backend == "local"
        or (backend in ("flash", "fused") and not is_half)
        or (backend == "flash" and (has_sinks or config.multi_latent_attention)),
    }
    return next((name for name, is_on in options.items() if is_on), None)
