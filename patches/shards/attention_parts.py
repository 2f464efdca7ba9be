"""What all kinds of attention share: a stock constructor that builds shards split by head."""

from __future__ import annotations

import os
from dataclasses import replace
from functools import partial

from megatron.core.extensions import transformer_engine as te
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.attention import Attention, CrossAttention
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.spec_utils import ModuleSpec
from torch import Tensor
from torch.distributed import ProcessGroup

from mindspeed_tp.backends.libraries import has_te
from mindspeed_tp.layers import holdings
from mindspeed_tp.layers.attention import UnalignedDotProductAttention
from mindspeed_tp.layers.holdings import Holding
from mindspeed_tp.layers.mask_rules import LocalRules, TECrossRules, TERules
from mindspeed_tp.layers.sharded import config_with
from mindspeed_tp.layers.unfused_attention import LocalAttentionForTE
from mindspeed_tp.layout import HeadLayout, Partition, Split, refusals
from mindspeed_tp.layout.cuts import Use, cuts
from mindspeed_tp.layout.decision import Unaligned
from mindspeed_tp.ops.attention.assembly import assembled
from mindspeed_tp_patches.engine import Call, registry, versions
from mindspeed_tp_patches.policy import decisions, specs
from mindspeed_tp_patches.policy.job import extras_of
from mindspeed_tp_patches.stand_ins import absent

SINKS = "softmax_offset"


def build_by_head(
    call: Call, module: Attention, decision: Unaligned, **linears: Partition | None
) -> None:
    """Runs stock's constructor as if each rank had one head. Its linears get their true sizes.

    One without a partition gets, for each true head, as many features as stock asks for a head.
    """
    config, submodules = call.argument("config"), call.argument("submodules")
    heads, cause = decision.layout.attention, decision.cause
    if heads.splits_heads and config.softmax_type == "learnable":
        raise refusals.refusal("sinks_in_teams", cause)
    core = _core_attention(submodules.core_attention, module, config, decision)
    stock: type[Attention] = call.target.owner  # type: ignore[assignment]
    own = type(module).get_query_key_value_tensors
    if own is not stock.get_query_key_value_tensors and not registry.is_patched(own):
        raise specs.foreign_layer("attention", type(module), cause)

    resized: dict[str, dict[str, object]] = {
        name: {"resize": partial(_true_partition, given, heads)} for name, given in linears.items()
    }
    submodules = specs.with_unaligned_linears(submodules, decision, **resized)
    stand_in = config_with(config, num_attention_heads=cause.ranks, num_query_groups=cause.ranks)
    with decisions.constructing(decision):
        call(config=stand_in, submodules=replace(submodules, core_attention=core))

    for part in module.modules():
        if getattr(part, "config", None) is stand_in:
            part.config = config
    if extras_of(config).alibi:
        module.core_attention.use_alibi()
    module.tp_decision, rank = decision, module.linear_proj.shard_group.rank()
    by_head = Holding(0, Partition.of(heads.heads), module.linear_proj.shard_group)
    holdings.note(module.core_attention, {SINKS: by_head})
    cuts.note(module, module.linear_proj.partition.split, Use.INNER)
    module.query_projection_size = module.linear_proj.partition.split.total
    module.kv_projection_size = heads.groups * heads.head_size
    module.num_attention_heads_per_partition = len(heads.held[rank])
    module.num_query_groups_per_partition = len(heads.shares[rank])
    inner = linears.keys() - {"linear_qkv", "linear_proj"}
    if heads.splits_heads and inner:  # Stock's code reads their outputs as whole heads.
        module.tp_assembled = {
            name: (getattr(module, name).partition.split, None) for name in inner
        }
        module.register_forward_pre_hook(_assemble_outputs)


def _assemble_outputs(module: Attention, inputs: object) -> None:
    """The hooks move, so that they come after any adapter or hook that was added meanwhile."""
    heads, group = module.tp_decision.layout.attention, module.pg_collection.tp
    for name, (split, hook) in module.tp_assembled.items():
        if hook:
            hook.remove()
        hook = getattr(module, name).register_forward_hook(
            partial(_whole_head, heads, split, group)
        )
        module.tp_assembled[name] = split, hook


def _whole_head(
    heads: HeadLayout,
    split: Split,
    group: ProcessGroup,
    linear: object,
    inputs: object,
    outputs: tuple[Tensor, None],
) -> tuple[Tensor, None]:
    def needed_by(rank: int) -> list[range]:
        return [heads.held_features(rank, split.total)]

    return assembled(outputs[0], split, needed_by, group)[0], outputs[1]


def _true_partition(given: Partition | None, layout: HeadLayout, stand_in_size: int) -> Partition:
    return given or Partition.of(layout.features(stand_in_size // layout.heads.ranks))


def _core_attention(
    spec: object, module: Attention, config: TransformerConfig, decision: Unaligned
) -> ModuleSpec:
    asked_for = specs.class_in(spec)
    kind: type = UnalignedDotProductAttention
    rules: object = TECrossRules if isinstance(module, CrossAttention) else TERules
    if asked_for is DotProductAttention:
        rules = partial(LocalRules, window_replaces_mask=versions.WINDOW_REPLACES_MASK.hold())
    elif has_te() and asked_for is te.TEDotProductAttention:
        if decision.keeps_te and (option := _beyond_te(config)):
            absent.note(f"torch's attention, for {option}")
        elif decision.keeps_te:
            from mindspeed_tp.layers.te.attention import UnalignedTEDotProductAttention

            kind = UnalignedTEDotProductAttention
    elif asked_for is not LocalAttentionForTE:
        raise specs.foreign_layer("core_attention", asked_for, decision.cause)
    options = {"layout": decision.layout, "rules": rules, "cause": decision.cause}
    if cap := _soft_cap(config):
        if extras_of(config).alibi or config.softmax_type != "vanilla":
            raise refusals.refusal("soft_cap", decision.cause)
        options["soft_cap"] = cap
    return ModuleSpec(kind, params=getattr(spec, "params", {}) | options)


def _soft_cap(config: TransformerConfig) -> float | None:
    of_megatron = getattr(config, "attn_logit_softcapping", None)
    return extras_of(config).attn_logit_softcapping or of_megatron


def _beyond_te(config: TransformerConfig) -> str | None:
    """An option that TE's attention refuses, or that it has not been compared with."""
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
