"""What all kinds of attention share: a stock constructor that builds shards split by head."""

from __future__ import annotations

import inspect
from dataclasses import replace
from typing import Any

from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.utils import is_layer_window_attention
from torch.distributed import ProcessGroup

from mindspeed_tp.layers.attention import UnalignedDotProductAttention
from mindspeed_tp.layers.sharded import config_with
from mindspeed_tp.layout import ModelLayout, Partition

from . import choice
from .registry import Original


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
    if submodules.core_attention is not DotProductAttention:
        raise choice.foreign_layer("core_attention", submodules.core_attention, layout)
    if type(module).get_query_key_value_tensors is not stock.get_query_key_value_tensors:
        raise choice.foreign_layer("attention", type(module), layout)
    heads, rank = layout.attention, group.rank()

    class CoreAttention:
        """A class, because Megatron's `build_module` returns a function instead of calling it."""

        def __new__(cls, *, attn_mask_type: Any, softmax_scale: Any, **others: Any) -> Any:
            windowed = is_layer_window_attention(
                config.window_size, config.window_attn_skip_freq, others["layer_number"]
            )
            window, cp_group = config.window_size if windowed else None, others["pg_collection"].cp
            return UnalignedDotProductAttention(
                config,
                heads,
                group,
                attn_mask_type,
                softmax_scale,
                window,
                cp_group,
                window_replaces_mask=choice.megatron_release() < (0, 20),
            )

    parts = {
        name: _linear_by_head(choice.unaligned_class(submodules, name, layout), partition, layout)
        for name, partition in linears.items()
    }
    stand_in = config_with(config, num_attention_heads=group.size(), num_query_groups=group.size())
    call.arguments["config"] = stand_in
    call.arguments["submodules"] = replace(submodules, core_attention=CoreAttention, **parts)
    with choice.under_construction.set(layout):
        original(*call.args, **call.kwargs)

    for part in module.modules():
        if getattr(part, "config", None) is stand_in:
            part.config = config
    module.unaligned_layout = layout
    module.query_projection_size = module.linear_proj.input_size
    module.kv_projection_size = heads.groups * heads.head_size
    module.num_attention_heads_per_partition = heads.heads.sizes[rank]
    module.num_query_groups_per_partition = len(heads.shares[rank])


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
