"""Attention over many sequences in one kernel call, which skips the masked-out blocks."""

from __future__ import annotations

from functools import cache
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from mindspeed_tp.backends.from_host import to_device
from mindspeed_tp.backends.kernels import available
from mindspeed_tp.backends.kernels.attention import with_one_head_size

#: Ascend's `sparse_mode`s that count from the last query and the last key.
_CAUSAL_FROM_THE_END, _BAND_FROM_THE_END = 3, 4
_NO_LIMIT = 2**31 - 1
#: The compute capabilities of the A100, the H100 and the B200.
_LARGE_GPUS = (8, 0), (9, 0), (10, 0)
# Unlike `varlen_attn`, it takes dropout, and has had a window and grouped K/V since torch 2.6.
_flash_attention = torch.ops.aten._flash_attention_forward


class Ends(NamedTuple):
    """The cumulative lengths of the packed sequences, for the queries or for the keys."""

    on_host: list[int]
    #: The same in int32, after a leading 0.
    on_device: Tensor
    longest: int

    @classmethod
    def of(cls, lengths: list[int], device: torch.device) -> Ends:
        ends = list(accumulate(lengths))
        with_zero = torch.tensor([0, *ends], dtype=torch.int32, device="cpu")
        return cls(ends, to_device(with_zero, device), max(lengths))


def fits(query: Tensor, value: Tensor, dropout: float, sequences: int, tokens: int) -> bool:
    """Whether `packed_attention` has a kernel for these `[..., heads, size]` inputs."""
    size = max(query.size(-1), value.size(-1))
    if query.dtype != value.dtype:
        return False
    if available.on_npu("packed-attention", query):
        is_small = sequences <= 1024 and tokens <= 2**20 and query.size(-2) <= 256 and size <= 768
        return is_small and dropout < 1
    if query.device.type != "cuda" or not available.serves("packed-attention", query):
        return False
    if query.element_size() != 2 or dropout >= 1 or not torch.backends.cuda.flash_sdp_enabled():
        return False
    # Above 192, the backward pass needs more shared memory than the other GPUs have.
    capability = torch.cuda.get_device_capability(query.device)
    return capability >= (8, 0) and size <= (256 if capability in _LARGE_GPUS else 192)


def packed_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    queries: Ends,
    keys: Ends,
    window: tuple[int, int],
    dropout: float,
    scale: float,
) -> Tensor:
    """Attends on `[tokens, heads, size]`, with equally many query heads per K/V head.

    Each sequence's last query is aligned with its last key. A query sees `window` keys before and
    after its own, where -1 sets no limit.
    """
    value_size = value.size(-1)
    query, key, value = (each.contiguous() for each in with_one_head_size(query, key, value))
    if query.device.type == "npu":
        output = available.torch_npu().npu_fusion_attention(
            *(query, key, value, query.size(1), "TND"),
            scale=scale,
            keep_prob=1 - dropout,
            actual_seq_qlen=queries.on_host,
            actual_seq_kvlen=keys.on_host,
            **_npu_sparsity(window, query.device),
        )[0]
    else:
        output = _flash_attention(
            *(query, key, value, queries.on_device, keys.on_device, queries.longest, keys.longest),
            dropout_p=dropout,
            is_causal=window == (-1, 0),
            return_debug_mask=False,
            scale=scale,
            window_size_left=window[0],
            window_size_right=window[1],
        )[0]
    return output[..., :value_size]


def _npu_sparsity(window: tuple[int, int], device: torch.device) -> dict[str, object]:
    if window == (-1, -1):
        return {}
    if window == (-1, 0):
        return {"atten_mask": _npu_triangle(device), "sparse_mode": _CAUSAL_FROM_THE_END}
    before, after = (_NO_LIMIT if reach < 0 else reach for reach in window)
    band = {"sparse_mode": _BAND_FROM_THE_END, "pre_tockens": before, "next_tockens": after}
    return {"atten_mask": _npu_triangle(device), **band}


@cache
@torch.inference_mode(False)  # Training may follow, and saves it for the backward pass.
def _npu_triangle(device: torch.device) -> Tensor:
    """Returns the fixed mask that Ascend's sparse modes take for sequences of any length."""
    return torch.ones(2048, 2048, dtype=torch.bool, device=device).triu(1)
