"""Puts our core attention into stock's layers, for flash attention or masks on middle stages."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from megatron.core.transformer.attention import SelfAttention
from megatron.core.transformer.dot_product_attention import DotProductAttention
from torch.nn import Module

from mindspeed_tp.layers import parameters
from mindspeed_tp.layers.attention import UnalignedDotProductAttention
from mindspeed_tp.layers.mask_rules import LocalRules, TERules
from mindspeed_tp.layers.sharded import config_with
from mindspeed_tp.layers.unfused_attention import LocalAttentionForTE
from mindspeed_tp.layout import Split, plan
from mindspeed_tp.layout.reasons import Reasons
from mindspeed_tp_patches.engine import versions
from mindspeed_tp_patches.policy import decisions


def fuse_attention(model: Module, kind: type = DotProductAttention) -> None:
    """Replaces each core attention of `kind`. Parameters, keys and collectives stay the same."""
    for attention in model.modules():
        if isinstance(attention, SelfAttention):
            stock = attention.core_attention
            if type(stock) is kind:
                attention.core_attention = _fused_like(stock, attention)


def _fused_like(stock: DotProductAttention, attention: SelfAttention) -> Module:
    config, ranks = attention.config, attention.pg_collection.tp.size()
    layout = plan(decisions.shape_of(config, ranks), ranks)
    heads = replace(layout.attention, heads=Split.balanced(layout.shape.heads, ranks))
    local_rules = partial(LocalRules, window_replaces_mask=versions.WINDOW_REPLACES_MASK.hold())
    fused = UnalignedDotProductAttention(
        config_with(config, perform_initialization=False),
        replace(layout, attention=heads),
        TERules if isinstance(stock, LocalAttentionForTE) else local_rules,
        Reasons((), ranks),
        pg_collection=attention.pg_collection,
        soft_cap=getattr(config, "attn_logit_softcapping", None),
        layer_number=stock.layer_number,
        attn_mask_type=stock.attn_mask_type,
        attention_type=stock.attention_type,
        softmax_scale=config.softmax_scale,
    )
    fused.config, fused.softmax_offset, fused.load_balancing = config, stock.softmax_offset, False
    parameters.register(fused, parameters.specs_of(stock))
    return fused
