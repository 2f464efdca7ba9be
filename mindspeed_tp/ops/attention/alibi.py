"""ALiBi without a bias matrix: the bias is encoded in extra features of the queries and keys."""

from __future__ import annotations

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from mindspeed_tp.backends.from_host import to_device
from mindspeed_tp.layout.queries import Document
from mindspeed_tp.ops.pass_cache import cached_for

_EXTRA_FEATURES = 8  # Fused kernels want a head size that is a multiple of 8.


def slopes(heads: int) -> list[float]:
    """Returns each head's slope. Heads beyond a power of two get slopes between the others'."""
    power = 1 << (heads.bit_length() - 1)
    whole_steps = [2 ** (-8 * (head + 1) / power) for head in range(power)]
    return whole_steps + [2 ** (-8 * (head + 0.5) / power) for head in range(heads - power)]


def with_position_bias(
    query: Tensor, key: Tensor, slope: Tensor, documents: tuple[Document, ...]
) -> tuple[Tensor, Tensor]:
    """Widens `[sequence, batch, heads, size]` so that query . key gains slope x key position.

    The query's position is left out, since softmax ignores it. Both factors are split into terms
    that even bfloat16 holds exactly, and the kernels sum their products in float32.
    """
    position = cached_for((), (documents, len(key)), lambda: _positions(documents, key))
    digits = torch.stack([position & 0x7F, position & 0x3F80, position & ~0x3FFF], dim=-1)
    coarse = slope.to(query.dtype)
    terms = torch.stack([coarse, (slope - coarse).to(query.dtype)], dim=-1)
    query_features = terms.repeat_interleave(3, dim=-1)
    key_features = digits.to(key.dtype).repeat(1, 2)[:, None, None]

    def widen(tensor: Tensor, features: Tensor) -> Tensor:
        features = F.pad(features, (0, _EXTRA_FEATURES - features.size(-1)))
        return torch.cat([tensor, features.expand(*tensor.shape[:-1], -1)], dim=-1)

    return widen(query, query_features), widen(key, key_features)


def _positions(documents: tuple[Document, ...], key: Tensor) -> Tensor:
    """Returns each key's position within its document. Larger numbers would lose precision."""
    starts = [0, *(each.keys.start for each in documents), len(key)]
    runs = [torch.arange(stop - start, device="cpu") for start, stop in pairwise(starts)]
    return to_device(torch.cat(runs), key.device)
