"""TE's core attention, for any run of query heads."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import cache
from itertools import accumulate
from math import gcd
from typing import Any

import torch
from megatron.core.extensions.transformer_engine import TEDotProductAttention
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.enums import AttnMaskType
from torch import Tensor
from transformer_engine.pytorch import fp8_autocast

from mindspeed_tp import environment
from mindspeed_tp.layers.attention import UnalignedDotProductAttention, repeat_groups
from mindspeed_tp.layers.mask_rules import MaskRules
from mindspeed_tp.layers.sharded import config_with
from mindspeed_tp.layout import HeadLayout
from mindspeed_tp.layout.reasons import Cause
from mindspeed_tp.ops.attention.masks import (
    CAUSAL,
    EVERYTHING,
    Grid,
    Mask,
    Window,
    once,
    read_documents,
)


class UnalignedTEDotProductAttention(TEDotProductAttention):
    """Makes one call of TE, which is never given a mask: its fused kernels would ignore it.

    What a type and a window cannot say goes to `by_torch`.
    """

    def __init__(
        self,
        config: TransformerConfig,
        layout: HeadLayout,
        rules: Callable[[Window | None], MaskRules],
        cause: Cause,
        *,
        pg_collection: ProcessGroupCollection,
        **options: Any,
    ) -> None:
        sizes = [share.heads for share in layout.shares[pg_collection.tp.rank()]]
        # TE needs equally many query heads for each K/V head, so it gets some of those repeated.
        copies, ranks = [size // gcd(*sizes) for size in sizes], layout.heads.ranks
        virtual = config_with(
            config,
            num_attention_heads=sum(sizes) * ranks,
            num_query_groups=sum(copies) * ranks,
            window_size=None,
            # TE goes by its variable, and the result is the same either way.
            apply_query_key_layer_scaling=bool(int(os.getenv("NVTE_APPLY_QK_LAYER_SCALING", "0"))),
        )
        super().__init__(virtual, pg_collection=pg_collection, **options)
        self.config, self._copies = config, copies
        self.by_torch = UnalignedDotProductAttention(
            config, layout, rules, cause, pg_collection=pg_collection, **options
        )
        self.layout, self.partition = layout, self.by_torch.partition
        self.softmax_offset = self.by_torch.softmax_offset
        del self.by_torch.softmax_offset

    def sharded_state_dict(self, prefix: str = "", *args: Any, **kwargs: Any) -> dict[str, Any]:
        as_if_even = super().sharded_state_dict(prefix, *args, **kwargs)
        return self.by_torch.with_true_sinks(as_if_even, prefix)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Tensor | None,
        attn_mask_type: AttnMaskType | None = None,
        attention_bias: Tensor | None = None,
        packed_seq_params: PackedSeqParams | None = None,
    ) -> Tensor:
        """`[sequence, batch, heads, size]` inputs to `[sequence, batch, heads x size]`."""
        rules, cached = self.by_torch.rules, len(key) - len(query)
        kind = rules.kind(self.by_torch.own_mask_type(), attn_mask_type, cached > 0)
        output, packing = None, packed_seq_params
        if attention_bias is None and packing is None:
            grid = Grid((range(cached, len(key)),), len(key))
            mask = rules.read(attention_mask, kind, grid, query.size(1))
            output = self._by_te(query, key, value, mask, None)
        elif attention_bias is None and packing and (packing.qkv_format, query.dim()) == ("thd", 3):
            mask = rules.in_documents(attention_mask, kind)
            output = self._packed_by_te(query, key, value, mask, packing)
        if output is not None:
            return output
        # Not as its parameter, which would list the sinks twice.
        object.__setattr__(self.by_torch, "softmax_offset", self.softmax_offset)
        output = self.by_torch(
            query, key, value, attention_mask, attn_mask_type, attention_bias, packed_seq_params
        )
        _warn_of_torchs_attention()
        return output

    def _by_te(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Mask, packing: PackedSeqParams | None
    ) -> Tensor | None:
        """None if TE cannot do it."""
        window = _window_of(mask)
        if window is None:
            return None
        kind = AttnMaskType.no_mask
        if window[1] == 0:
            kind = AttnMaskType["causal" if len(query) == len(key) else "causal_bottom_right"]
        self.window_size = window
        key, value = (repeat_groups(tensor, self._copies) for tensor in (key, value))
        query, key, value = map(_by_itself, (query, key, value))
        # With FP8 on, TE would add a slot to the buffer that all ranks reduce. A rank whose mask
        # went to `by_torch` would lack that slot.
        with fp8_autocast(enabled=False):
            return super().forward(query, key, value, None, kind, packed_seq_params=packing)

    def _packed_by_te(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Mask, packing: PackedSeqParams
    ) -> Tensor | None:
        """TE's backends differ in what they make of padding, so it counts as tokens here.

        It follows its document, and a causal mask hides it from that.
        """
        documents = tuple(read_documents(packing, len(query)))
        has_padding = any(padding for _, padding in documents)
        if has_padding and mask.reach[1] != 0:
            return None
        gapless, is_padding = once((), documents, lambda: _without_gaps(documents, query.device))
        output = self._by_te(query, key, value, mask, gapless)
        return output.masked_fill(is_padding, 0) if has_padding and output is not None else output


def _by_itself(x: Tensor) -> Tensor:
    """TE tells the layout from strides and offsets, which a slice of one token keeps."""
    flat = x.reshape(-1)
    return (flat.clone() if flat.storage_offset() else flat).view(x.shape)


def _window_of(mask: Mask) -> Window | None:
    """All that `mask` says, if it is a window that TE takes."""
    is_known = mask.reach in (CAUSAL, EVERYTHING) or min(mask.reach) >= 0
    return mask.reach if mask.allowed is None and mask.documents is None and is_known else None


def _without_gaps(
    documents: tuple[tuple[int, int], ...], device: torch.device
) -> tuple[PackedSeqParams, Tensor]:
    """The documents with their padding, and `[tokens, 1]`, True for that padding."""
    lengths = list(filter(None, map(sum, documents)))
    ends = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32).to(device, non_blocking=True)
    packing = PackedSeqParams(
        qkv_format="thd",
        cu_seqlens_q=ends,
        cu_seqlens_kv=ends,
        max_seqlen_q=max(lengths),
        max_seqlen_kv=max(lengths),
    )
    is_padding = torch.cat([torch.arange(n + padding) >= n for n, padding in documents])
    return packing, is_padding[:, None].to(device, non_blocking=True)


@cache
def _warn_of_torchs_attention() -> None:
    environment.warn_once_per_job(
        "mindspeed-tp gives torch's attention the calls whose mask hides more than the future or "
        "a window does, because Transformer Engine's fused kernels would ignore that."
    )
