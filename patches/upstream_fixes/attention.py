"""Fixes for stock attention."""

from __future__ import annotations

from megatron.core import tensor_parallel
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.enums import AttnMaskType
from torch import Tensor
from torch.nn import Module, Parameter

from mindspeed_tp.layers.mask_rules import is_causal
from mindspeed_tp.ops.attention.masks import CAUSAL, Grid
from mindspeed_tp_patches.engine import Call, patch, versions
from mindspeed_tp_patches.upstream_fixes import permalink

CORE_ATTENTION = "megatron.core.transformer.dot_product_attention:DotProductAttention"
TE_ATTENTION = "megatron.core.extensions.transformer_engine:TEDotProductAttention"
UNMARKED = versions.SINKS_ARE_NOT_MARKED_AS_SPLIT
UNMARKED_SINKS = "Its sinks are not marked as split, so the gradient norm counts one rank's only."


@patch(
    f"{TE_ATTENTION}.__init__",
    releases=UNMARKED,
    with_te=True,
    reason=UNMARKED_SINKS,
    upstream=permalink("core/extensions/transformer_engine.py", 1288),
)
@patch(
    f"{CORE_ATTENTION}.__init__",
    releases=UNMARKED,
    reason=UNMARKED_SINKS,
    upstream=permalink("core/transformer/dot_product_attention.py", 129),
)
def mark_sinks(call: Call, module: Module) -> None:
    call()
    sinks = getattr(module, "softmax_offset", None)
    if isinstance(sinks, Parameter) and not hasattr(sinks, "tensor_model_parallel"):
        tensor_parallel.set_tensor_model_parallel_attributes(sinks, True, 0, 1)


@patch(
    f"{CORE_ATTENTION}.forward",
    reason="It builds no mask for causal mask types other than `causal`.",
    upstream=permalink("core/fusions/fused_softmax.py", 323),
)
def add_causal_mask(
    call: Call,
    module: DotProductAttention,
    query: Tensor,
    key: Tensor,
    attention_mask: Tensor | None,
    attn_mask_type: AttnMaskType | None,
) -> Tensor:
    softmax = module.scale_mask_softmax
    built = getattr(softmax, "attn_mask_type", module.attn_mask_type)
    missed = built is not AttnMaskType.causal and (is_causal(built) or is_causal(attn_mask_type))
    if not missed or attention_mask is not None or getattr(softmax, "window_size", None):
        return call()
    grid = Grid((range(len(key) - len(query), len(key)),), len(key))
    return call(attention_mask=grid.outside(CAUSAL, query.device)[None, None])
