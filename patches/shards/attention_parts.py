"""What all kinds of attention share: a stock constructor that builds shards split by head."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from megatron.core.transformer.attention import Attention
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.spec_utils import ModuleSpec

from mindspeed_tp.layers.attention import UnalignedDotProductAttention
from mindspeed_tp.layers.mask_rules import LocalRules, MaskRules, TERules
from mindspeed_tp.layers.sharded import config_with
from mindspeed_tp.layers.unfused_attention import LocalAttentionForTE
from mindspeed_tp.layout import HeadLayout, Partition
from mindspeed_tp.layout.cuts import Use, cuts
from mindspeed_tp.layout.decision import Unaligned
from mindspeed_tp.layout.reasons import Cause
from mindspeed_tp_patches.engine import Call, versions
from mindspeed_tp_patches.policy import decisions, specs
from mindspeed_tp_patches.policy.job import extras_of


def build_by_head(
    call: Call, module: Attention, decision: Unaligned, **linears: Partition | None
) -> None:
    """Runs stock's constructor as if each rank had one head. Its linears get their true sizes.

    One without a partition gets, for each true head, as many features as stock asks for a head.
    """
    config, submodules = call.argument("config"), call.argument("submodules")
    heads, cause = decision.layout.attention, decision.cause
    rules = _mask_rules(submodules.core_attention, cause)
    stock: type[Attention] = call.target.owner  # type: ignore[assignment]
    if type(module).get_query_key_value_tensors is not stock.get_query_key_value_tensors:
        raise specs.foreign_layer("attention", type(module), cause)

    options = {"layout": heads, "rules": rules, "cause": cause}
    core = ModuleSpec(UnalignedDotProductAttention, params=options)
    resized: dict[str, dict[str, object]] = {
        name: {"resize": partial(_true_partition, given, heads)} for name, given in linears.items()
    }
    submodules = specs.with_unaligned_linears(submodules, cause, **resized)
    stand_in = config_with(config, num_attention_heads=cause.ranks, num_query_groups=cause.ranks)
    with decisions.constructing(decision):
        call(config=stand_in, submodules=replace(submodules, core_attention=core))

    for part in module.modules():
        if getattr(part, "config", None) is stand_in:
            part.config = config
    if extras_of(config).alibi:
        module.core_attention.use_alibi()
    module.tp_decision, rank = decision, module.linear_proj.tp_group.rank()
    cuts.note(module, module.linear_proj.partition.split, Use.INNER)
    module.query_projection_size = module.linear_proj.input_size
    module.kv_projection_size = heads.groups * heads.head_size
    module.num_attention_heads_per_partition = heads.heads.sizes[rank]
    module.num_query_groups_per_partition = len(heads.shares[rank])


def _true_partition(given: Partition | None, layout: HeadLayout, stand_in_size: int) -> Partition:
    return given or Partition.of(layout.heads.scaled(stand_in_size // layout.heads.ranks))


def _mask_rules(core_attention: object, cause: Cause) -> Callable[..., MaskRules]:
    if core_attention is LocalAttentionForTE:
        return TERules
    if core_attention is DotProductAttention:
        return partial(LocalRules, window_replaces_mask=versions.WINDOW_REPLACES_MASK.hold())
    raise specs.foreign_layer("core_attention", core_attention, cause)
