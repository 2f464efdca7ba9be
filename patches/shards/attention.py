"""Self-attention split by query head. Megatron's `Attention.forward` runs as it is."""

from __future__ import annotations

from typing import Any

import torch
from megatron.core.transformer.attention import SelfAttention
from torch import Tensor
from torch.distributed import ProcessGroup

from mindspeed_tp.collectives import forward_context
from mindspeed_tp.collectives.kv_exchange import KVExchange, separate_gates, unpack_qkv
from mindspeed_tp.layers import parameters
from mindspeed_tp.layers.attention import SINKS
from mindspeed_tp.layers.like_te.linear import UnalignedLayerNormColumnParallelLinear
from mindspeed_tp.layers.linear import UnalignedColumnParallelLinear
from mindspeed_tp.layers.one_rank import StandInGroup
from mindspeed_tp.layers.shard_spec import ShardSpec, columns
from mindspeed_tp.layers.state import decision_of
from mindspeed_tp.layout import HeadLayout, refusals
from mindspeed_tp.layout.head_groups import HeadGroupLayout
from mindspeed_tp.ops import user_code
from mindspeed_tp.ops.attention.assembly import assembled
from mindspeed_tp_patches.engine import Call, patch
from mindspeed_tp_patches.shards.attention_parts import build_by_head, decision_by_head

ATTENTION = "megatron.core.transformer.attention:SelfAttention"
_OVERLAPPING = (UnalignedColumnParallelLinear, UnalignedLayerNormColumnParallelLinear)


@patch(f"{ATTENTION}.__init__", reason="It gives every rank the same number of whole groups.")
def build_attention(call: Call, module: SelfAttention) -> None:
    decision = decision_by_head(call, module)
    if decision is None:
        call()
        core = module.core_attention
        if torch.is_tensor(sinks := getattr(core, SINKS, None)) and not parameters.specs_of(core):
            parameters.register_stock(core, {SINKS: 0}, module.pg_collection.tp, len(sinks))
        return None
    heads = decision.layout.attention
    linears = {
        "linear_qkv": ShardSpec(0, heads.qkv_ranges),
        "linear_proj": columns(heads.projection),
    }
    build_by_head(call, module, decision, linears)


@patch(
    f"{ATTENTION}.get_query_key_value_tensors",
    reason="It reads a rank's QKV rows as whole, equal groups.",
)
def query_key_value(call: Call, module: SelfAttention, hidden_states: Tensor) -> tuple[Tensor, ...]:
    decision = decision_of(module)
    if decision is None or isinstance(module.pg_collection.tp, StandInGroup):
        return call()
    if user_code.is_user_code(call.original):
        raise refusals.refusal("early_patch", decision.reasons)
    heads, group = decision.layout.attention, module.pg_collection.tp
    if isinstance(heads, HeadGroupLayout):
        fused, _ = module.linear_qkv(hidden_states)
        parts = assembled(fused, heads.qkv_rows, heads.needed_rows, group)
        query, key, value, *gates = (each[:, :, None] for each in parts)
    else:
        query, key, value, *gates = _of_whole_heads(module.linear_qkv, hidden_states, heads, group)
    # After the exchange, so that every rank has a gradient for the key norm.
    if module.q_layernorm is not None:
        query = module.q_layernorm(query)
    if module.k_layernorm is not None:
        key = module.k_layernorm(key)
    return query, key, value, *gates


def _of_whole_heads(
    linear: Any, hidden_states: Tensor, heads: HeadLayout, group: ProcessGroup
) -> tuple[Tensor, ...]:
    unpadded = forward_context.current().unpadded
    tokens = unpadded.total if unpadded else None
    exchange = KVExchange(heads, group, tokens) if heads.groups_span_ranks else None
    # K and V can be sent during the GEMM only if no user code can change them after it.
    is_private = type(linear) in _OVERLAPPING and user_code.output_is_private(linear, type(linear))
    overlap = {"kv_exchange": exchange} if is_private and not linear.is_patched() else {}
    fused, _ = linear(hidden_states, **overlap)  # [sequence, batch, this rank's QKV rows]
    query, key, value = unpack_qkv(fused, heads, group.rank(), exchange)
    if not heads.output_gate:
        return query, key, value
    query, gate = separate_gates(query, heads, group.rank())
    return query, key, value, gate
