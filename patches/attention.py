"""Self-attention split by query head. Megatron's `Attention.forward` runs as it is."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from megatron.core.transformer.attention import SelfAttention
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.spec_utils import ModuleSpec, build_module
from megatron.core.transformer.utils import is_layer_window_attention
from torch import Tensor

from mindspeed_tp.collectives.kv_exchange import KVExchange, unpack_qkv
from mindspeed_tp.layers.attention import UnalignedDotProductAttention
from mindspeed_tp.layers.linear import UnalignedColumnParallelLinear
from mindspeed_tp.layers.sharded import config_with
from mindspeed_tp.layout import ModelLayout

from . import choice
from .registry import Original, bind, patch

ATTENTION = "megatron.core.transformer.attention:SelfAttention"


@patch(f"{ATTENTION}.__init__", reason="It gives every rank the same number of whole groups.")
def build(original: Original, module: Any, *args: Any, **kwargs: Any) -> None:
    call = bind(original, module, *args, **kwargs)
    config, submodules = call.arguments["config"], call.arguments["submodules"]
    group = choice.tp_group_of(call.arguments["pg_collection"])
    layout = choice.layout_of_part(config, group)
    if layout is None or group is None:
        return original(module, *args, **kwargs)
    _require_stock_attention(module, submodules, layout)
    heads, rank = layout.attention, group.rank()
    query_size, qkv_size = heads.projection.split.total, heads.qkv.split.total

    def core_attention(*, attn_mask_type: Any, softmax_scale: float | None, **_: Any) -> Any:
        windowed = is_layer_window_attention(
            config.window_size, config.window_attn_skip_freq, call.arguments["layer_number"]
        )
        window = config.window_size if windowed else None
        return UnalignedDotProductAttention(
            config, heads, group, attn_mask_type, softmax_scale, window
        )

    # The constructor gets head counts that divide, and its linears the true sizes all the same.
    linears = choice.with_unaligned_linears(
        submodules, layout, linear_qkv=heads.qkv, linear_proj=heads.projection
    )
    stand_in = config_with(config, num_attention_heads=group.size(), num_query_groups=group.size())
    call.arguments["config"] = stand_in
    call.arguments["submodules"] = replace(
        submodules,
        core_attention=core_attention,
        linear_qkv=_sized(linears.linear_qkv, config.hidden_size, qkv_size),
        linear_proj=_sized(linears.linear_proj, query_size, config.hidden_size),
    )
    original(*call.args, **call.kwargs)

    for part in module.modules():
        if getattr(part, "config", None) is stand_in:
            part.config = config
    module.unaligned_layout = layout
    module.query_projection_size, module.linear_qkv_out_dim = query_size, qkv_size
    module.kv_projection_size = heads.groups * heads.head_size
    module.num_attention_heads_per_partition = heads.heads.sizes[rank]
    module.num_query_groups_per_partition = len(heads.shares[rank])


@patch(
    f"{ATTENTION}.get_query_key_value_tensors",
    reason="It reads a rank's QKV rows as whole, equal groups.",
)
def project(
    original: Original, module: Any, hidden_states: Tensor, *args: Any, **kwargs: Any
) -> Any:
    layout = getattr(module, "unaligned_layout", None)
    if layout is None:
        return original(module, hidden_states, *args, **kwargs)
    heads, linear = layout.attention, module.linear_qkv
    exchange = KVExchange(heads, module.tp_group) if heads.groups_span_ranks else None
    overlap = {"kv_exchange": exchange} if _is_untouched(linear) else {}
    fused, _ = linear(hidden_states, **overlap)
    query, key, value = unpack_qkv(fused, heads, module.tp_group.rank(), exchange)
    # After the exchange, so that every rank has a gradient for the key norm.
    if module.q_layernorm is not None:
        query = module.q_layernorm(query)
    if module.k_layernorm is not None:
        key = module.k_layernorm(key)
    return query, key, value


def _is_untouched(linear: Any) -> bool:
    """False if an adapter or a hook may see or change its output: K/V must not leave before."""
    hooks = linear._forward_hooks or linear._backward_hooks or linear._backward_pre_hooks
    plain = type(linear) is UnalignedColumnParallelLinear and "forward" not in vars(linear)
    return plain and not hooks


def _require_stock_attention(module: Any, submodules: Any, layout: ModelLayout) -> None:
    if submodules.core_attention is not DotProductAttention:
        raise choice.foreign_layer("core_attention", submodules.core_attention, layout)
    if type(module).get_query_key_value_tensors is not SelfAttention.get_query_key_value_tensors:
        raise choice.foreign_layer("self_attention", type(module), layout)


def _sized(spec: ModuleSpec, *sizes: int) -> ModuleSpec:
    class Sized:
        """A class, because Megatron's `build_module` returns a function instead of calling it."""

        def __new__(cls, *_: int, **options: Any) -> Any:
            return build_module(spec, *sizes, **options)

    return ModuleSpec(Sized)
