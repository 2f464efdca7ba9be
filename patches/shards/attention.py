"""Self-attention split by query head. Megatron's `Attention.forward` runs as it is."""

from __future__ import annotations

from typing import Any

from megatron.core import tensor_parallel
from megatron.core.transformer.attention import SelfAttention
from megatron.core.transformer.enums import AttnMaskType
from torch import Tensor
from torch.nn import Parameter

from mindspeed_tp.collectives.kv_exchange import KVExchange, separate_gates, unpack_qkv
from mindspeed_tp.layers import user_code
from mindspeed_tp.layers.linear import UnalignedColumnParallelLinear
from mindspeed_tp.layers.mask_rules import is_causal
from mindspeed_tp.layout import refusals
from mindspeed_tp.ops.attention.masks import CAUSAL, Grid
from mindspeed_tp_patches.engine.registry import Original, bind, patch
from mindspeed_tp_patches.policy import choice
from mindspeed_tp_patches.shards.attention_parts import build_by_head

ATTENTION = "megatron.core.transformer.attention:SelfAttention"
CORE_ATTENTION = "megatron.core.transformer.dot_product_attention:DotProductAttention"


@patch(f"{ATTENTION}.__init__", reason="It gives every rank the same number of whole groups.")
def build(original: Original, module: Any, *args: Any, **kwargs: Any) -> None:
    call = bind(original, module, *args, **kwargs)
    group = choice.tp_group_of(call.arguments["pg_collection"])
    layout = choice.layout_of_part(call.arguments["config"], group)
    if layout is None or group is None:
        return original(module, *args, **kwargs)
    linears = {"linear_qkv": layout.attention.qkv, "linear_proj": None}
    build_by_head(original, call, SelfAttention, linears, layout, group)
    module.linear_qkv_out_dim = module.linear_qkv.output_size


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
    if user_code.is_users(original):
        raise refusals.refusal("early_patch", choice.describe(layout))
    heads, linear = layout.attention, module.linear_qkv
    exchange = KVExchange(heads, module.tp_group) if heads.groups_span_ranks else None
    # K and V may leave during the product only if nothing can change them after it.
    unseen = user_code.output_is_unseen(linear, UnalignedColumnParallelLinear)
    overlap = {"kv_exchange": exchange} if unseen and not linear.is_patched() else {}
    fused, _ = linear(hidden_states, **overlap)
    query, key, value = unpack_qkv(fused, heads, module.tp_group.rank(), exchange)
    gates: list[Tensor] = []
    if heads.output_gate:
        query, *gates = separate_gates(query, heads, module.tp_group.rank())
    # After the exchange, so that every rank has a gradient for the key norm.
    if module.q_layernorm is not None:
        query = module.q_layernorm(query)
    if module.k_layernorm is not None:
        key = module.k_layernorm(key)
    return query, key, value, *gates


@patch(
    f"{CORE_ATTENTION}.__init__",
    before="0.20",
    reason="Its sinks are not marked as split, so the gradient norm counts one rank's only.",
)
def mark_sinks(original: Original, module: Any, *args: Any, **kwargs: Any) -> None:
    original(module, *args, **kwargs)
    sinks = module.softmax_offset
    if isinstance(sinks, Parameter) and not hasattr(sinks, "tensor_model_parallel"):
        tensor_parallel.set_tensor_model_parallel_attributes(sinks, True, 0, 1)


@patch(f"{CORE_ATTENTION}.forward", reason="Of the causal mask types, it knows only `causal`.")
def hide_future(
    original: Original,
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    attn_mask_type: AttnMaskType | None = None,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    softmax = module.scale_mask_softmax
    built = getattr(softmax, "attn_mask_type", module.attn_mask_type)
    missed = built is not AttnMaskType.causal and (is_causal(built) or is_causal(attn_mask_type))
    if missed and attention_mask is None and not getattr(softmax, "window_size", None):
        grid = Grid((range(len(key) - len(query), len(key)),), len(key))
        attention_mask = grid.outside(CAUSAL, query.device)[None, None]
    return original(module, query, key, value, attention_mask, attn_mask_type, *args, **kwargs)
