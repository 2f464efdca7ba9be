"""RoPE, and the packed format of TE's unfused attention."""

from itertools import pairwise

import torch
from torch.nn.utils.rnn import pad_sequence


def _rotated(x, angles, starts, layout, interleaved, ends, cp_size, cp_rank):
    assert (starts, interleaved, cp_size) == (None, False, 1)
    if ends is None:
        angles = angles[: len(x)]
    else:
        angles = torch.cat([angles[:length, 0] for length in ends.diff().tolist()])
    turned, rest = x.float().tensor_split([angles.size(-1)], dim=-1)
    first, second = turned.chunk(2, dim=-1)
    turned = turned * angles.cos() + torch.cat([-second, first], dim=-1) * angles.sin()
    return torch.cat([turned, rest], dim=-1).to(x.dtype).contiguous()


fused_rope_forward = _rotated


def fused_rope_backward(gradient, angles, *options):
    return _rotated(gradient, -angles, *options)


def convert_thd_to_bshd(packed, ends, batch, length):
    documents = packed[: ends[-1]].split(ends.diff().tolist())
    return pad_sequence([*documents, packed.new_zeros(length, *packed.shape[1:])], True)[:batch]


def convert_bshd_to_thd(padded, ends, tokens):
    packed = padded.new_full(
        (int(tokens), *padded.shape[2:]), torch.nan
    )  # The kernel sets no more.
    packed[: ends[-1]] = torch.cat([row[:n] for row, n in zip(padded, ends.diff(), strict=True)])
    return packed


def thd_get_partitioned_indices(cu_seqlens, total_tokens, ranks, rank):
    """Each document has two chunks for each context-parallel rank: one early, and one late."""
    chunks = (torch.arange(*each).chunk(2 * ranks) for each in pairwise(cu_seqlens.tolist()))
    return torch.cat([own for each in chunks for own in (each[rank], each[-1 - rank])]).int()
