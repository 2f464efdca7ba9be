"""Attention sinks on the fused kernels: a sink is one more key, whose value is zero."""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from mindspeed_tp.ops.attention.masks import Mask


def with_sinks(
    query: Tensor, key: Tensor, value: Tensor, mask: Mask, logits: Tensor, scale: float
) -> tuple[Tensor, Tensor, Tensor, Mask]:
    """Prepends a sink key to `[sequence, batch, heads, size]`, for which head h scores `logits[h]`.

    The query may gain a first row too, which keeps a causal mask square. Drop that row's output.
    """
    # 1 / scale in two terms, since half precision would round it.
    spacing = torch.finfo(key.dtype).eps * 2 ** (math.frexp(1 / scale)[1] - 1)
    first = round(1 / scale / spacing) * spacing
    query = torch.cat([query, logits.to(query.dtype)[:, None].expand(*query.shape[:-1], 2)], dim=-1)
    if mask.causal and len(query) == len(key):
        query = _after_zeros(query)
    key, value = _after_zeros(F.pad(key, (0, 2))), _after_zeros(value)
    key[0, ..., -2].fill_(first)
    key[0, ..., -1].fill_(1 / scale - first)
    if mask.allowed is None:
        return query, key, value, mask
    # A query that may see nothing else gives all its weight to the sink.
    allowed = mask.allowed if mask.blind is None else mask.allowed & ~mask.blind
    allowed = F.pad(allowed.expand(-1, -1, -1, len(key) - 1), (1, 0), value=True)
    return query, key, value, Mask(allowed=allowed)


def _after_zeros(tensor: Tensor) -> Tensor:
    return torch.cat([tensor.new_zeros((1, *tensor.shape[1:])), tensor])
