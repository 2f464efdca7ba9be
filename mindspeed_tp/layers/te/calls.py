"""Works out how to hand one attention call to Transformer Engine (TE), or that it cannot be.

On an H100, TE gives most calls to cuDNN, including some that cuDNN then rejects.
"""

from __future__ import annotations

from enum import Enum
from functools import cache
from itertools import pairwise
from typing import NamedTuple

import torch
from megatron.core.packed_seq_params import PackedSeqParams
from torch import Tensor
from transformer_engine.pytorch.attention.dot_product_attention.utils import FlashAttentionUtils
from transformer_engine.pytorch.utils import get_cudnn_version, get_device_compute_capability

from mindspeed_tp.backends.from_host import to_device
from mindspeed_tp.backends.kernels.packed_attention import Ends
from mindspeed_tp.layout.queries import Document, Window
from mindspeed_tp.ops.attention.masks import CAUSAL, EVERYTHING

#: TE's mask types. Megatron passes on only the name, and its own enum lacks the last.
MaskType = Enum(
    "MaskType",
    "no_mask causal causal_bottom_right padding padding_causal padding_causal_bottom_right",
)


class TECall(NamedTuple):
    mask_type: MaskType
    window: Window
    #: The rows of K and V to pass. Zeros fill any that lie past their end.
    keys: range
    packing: PackedSeqParams | None = None
    #: `[tokens, 1]`, True for the rows of padding in a pack that has some.
    is_padding: Tensor | None = None

    @property
    def suits_fp8(self) -> bool:
        is_whole = self.mask_type in (MaskType.no_mask, MaskType.causal)
        return is_whole and self.window in (CAUSAL, EVERYTHING)


def for_sequence(
    queries: int, keys: int, window: Window, has_dropout: bool, has_sinks: bool
) -> TECall | None:
    """Returns the call for samples whose queries are their last tokens, or all of them."""
    if queries == 1 and (keys == 1 or has_sinks):  # cuDNN has no kernel for these.
        return None
    if window == EVERYTHING:
        return TECall(MaskType.no_mask, window, range(keys))
    if window[1] != 0:
        fits = queries == keys and min(window) >= 0
        return TECall(MaskType.no_mask, window, range(keys)) if fits else None
    if queries == 1:  # Before 9.10, cuDNN takes no mask for a single query.
        seen = range(keys) if window == CAUSAL else range(keys)[-1 - window[0] :]
        return TECall(MaskType.no_mask, EVERYTHING, seen) if len(seen) > 1 else None
    if queries == keys:
        return TECall(MaskType.causal, window, range(keys))
    # cuDNN has no dropout under a mask that is aligned with the last key.
    return None if has_dropout else TECall(MaskType.causal_bottom_right, window, range(keys))


@cache
def fuses_packs(has_sinks: bool) -> bool:
    """Whether TE has a fused kernel for packs. Its unfused code needs the square of the length."""
    if has_sinks and get_cudnn_version() < (9, 18, 0):
        return False
    has_flash_attention = FlashAttentionUtils.is_installed and not has_sinks
    return has_flash_attention or get_device_compute_capability() >= (9, 0)


def for_pack(
    documents: tuple[Document, ...], window: Window, has_dropout: bool, device: torch.device
) -> TECall | None:
    """Returns one call in the format `thd`, the only one for which TE rounds lengths up.

    In any other, cuDNN would build a graph for each new length. TE's backends differ on padding,
    so that is passed as tokens that the causal mask hides.
    """
    stop = documents[-1].keys.stop + documents[-1].padding
    starts = [each.keys.start for each in documents]
    rows, keys = [each.rows for each in documents], [b - a for a, b in pairwise([*starts, stop])]
    has_padding = any(each.padding for each in documents)
    if window[1] != 0:
        fits = not has_padding and (window == EVERYTHING or (rows == keys and min(window) >= 0))
        mask_type = MaskType.padding
    elif rows == keys:
        fits, mask_type = True, MaskType.padding_causal
    else:  # For this mask cuDNN has no dropout, and before 9.10 no window.
        fits, mask_type = window == CAUSAL and not has_dropout, MaskType.padding_causal_bottom_right
    if not fits:
        return None
    of_queries = Ends.of(rows, device)
    of_keys = of_queries if rows == keys else Ends.of(keys, device)
    packing = PackedSeqParams(
        qkv_format="thd",
        cu_seqlens_q=of_queries.on_device,
        cu_seqlens_kv=of_keys.on_device,
        max_seqlen_q=of_queries.longest,
        max_seqlen_kv=of_keys.longest,
    )
    is_padding = _padding_rows(documents, device) if has_padding else None
    return TECall(mask_type, window, range(stop), packing, is_padding)


def _padding_rows(documents: tuple[Document, ...], device: torch.device) -> Tensor:
    runs = [count for each in documents for count in (each.queries, each.padding)]
    numbers = torch.repeat_interleave(torch.tensor(runs, device="cpu"))
    return to_device(numbers[:, None] % 2 == 1, device)
