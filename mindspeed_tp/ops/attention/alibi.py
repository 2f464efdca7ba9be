"""ALiBi with no bias matrix: the bias rides in extra features of the queries and keys."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

_EXTRA_FEATURES = 8  # Fused kernels want a head size that is a multiple of 8.


def slopes(heads: int) -> list[float]:
    """By global head index. Heads beyond a power of two take the steps between the others'."""
    power = 1 << (heads.bit_length() - 1)
    whole_steps = [2 ** (-8 * (head + 1) / power) for head in range(power)]
    return whole_steps + [2 ** (-8 * (head + 0.5) / power) for head in range(heads - power)]


def with_position_bias(query: Tensor, key: Tensor, slope: Tensor) -> tuple[Tensor, Tensor]:
    """Widens `[sequence, batch, heads, size]` so that query . key gains slope x key position.

    Softmax ignores the query's own position. Both factors are cut into terms that even bfloat16
    holds exactly, and kernels add the products up in float32.
    """
    position = torch.arange(len(key), device=key.device)
    digits = torch.stack([position & 0x7F, position & 0x3F80, position & ~0x3FFF], dim=-1)
    coarse = slope.to(query.dtype)
    terms = torch.stack([coarse, (slope - coarse).to(query.dtype)], dim=-1)
    query_features = terms.repeat_interleave(3, dim=-1)
    key_features = digits.to(key.dtype).repeat(1, 2)[:, None, None]

    def widen(tensor: Tensor, features: Tensor) -> Tensor:
        features = F.pad(features, (0, _EXTRA_FEATURES - features.size(-1)))
        return torch.cat([tensor, features.expand(*tensor.shape[:-1], -1)], dim=-1)

    return widen(query, query_features), widen(key, key_features)
