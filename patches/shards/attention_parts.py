"""What all kinds of attention share: a stock constructor that builds shards split by head."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.spec_utils import ModuleSpec
from torch.distributed import ProcessGroup

from mindspeed_tp.layers.attention import UnalignedDotProductAttention
from mindspeed_tp.layers.mask_rules import LocalRules, MaskRules, TERules
from mindspeed_tp.layers.sharded import config_with
from mindspeed_tp.layers.unfused_attention import LocalAttentionForTE
from mindspeed_tp.layout import ModelLayout, Partition
from mindspeed_tp.layout.cuts import Use, cuts
from mindspeed_tp_patches.engine.registry import Original
from mindspeed_tp_patches.policy import choice


def build_by_head(
    original: Original,
    call: inspect.BoundArguments,
    stock: Any,
    linears: dict[str, Partition | None],
    layout: ModelLayout,
    group: ProcessGroup,
) -> None:
    """Runs the constructor of `stock` on head counts that divide. Its linears get the true sizes.

    A linear without a partition has the same number of features for each head.
    """
    module, config = call.args[0], call.arguments["config"]
    submodules = call.arguments["submodules"]
    rules = _mask_rules(submodules.core_attention, layout)
    if type(module).get_query_key_value_tensors is not stock.get_query_key_value_tensors:
        raise choice.foreign_layer("attention", type(module), layout)
    heads, rank = layout.attention, group.rank()

    parts = {
        name: _linear_by_head(choice.unaligned_class(submodules, name, layout), partition, layout)
        for name, partition in linears.items()
    }
    stand_in = config_with(config, num_attention_heads=group.size(), num_query_groups=group.size())
    call.arguments["config"] = stand_in
    core = ModuleSpec(UnalignedDotProductAttention, params={"layout": heads, "rules": rules})
    call.arguments["submodules"] = replace(submodules, core_attention=core, **parts)
    with choice.under_construction.set(layout):
        original(*call.args, **call.kwargs)

    for part in module.modules():
        if getattr(part, "config", None) is stand_in:
            part.config = config
    if choice.extras_of(config).alibi:
        module.core_attention.use_alibi()
    module.unaligned_layout = layout
    cuts.note(module, module.linear_proj.partition.split, Use.INNER)
    module.query_projection_size = module.linear_proj.input_size
    module.kv_projection_size = heads.groups * heads.head_size
    module.num_attention_heads_per_partition = heads.heads.sizes[rank]
    module.num_query_groups_per_partition = len(heads.shares[rank])


def _mask_rules(core_attention: Any, layout: ModelLayout) -> Callable[..., MaskRules]:
    if core_attention is LocalAttentionForTE:
        return TERules
    if core_attention is DotProductAttention:
        return partial(LocalRules, window_replaces_mask=choice.megatron_release() < (0, 20))
    raise choice.foreign_layer("core_attention", core_attention, layout)


def _linear_by_head(linear: Any, given: Partition | None, layout: ModelLayout) -> type:
    heads = layout.attention.heads

    class Linear:
        def __new__(cls, input_size: int, output_size: int, **options: Any) -> Any:
            sizes = {"input_size": input_size, "output_size": output_size}
            per_head = sizes[linear.split_size] // heads.ranks
            partition = given or Partition.of(heads.scaled(per_head))
            sizes[linear.split_size] = partition.split.total
            return linear(**sizes, **options, partition=partition)

    return Linear
