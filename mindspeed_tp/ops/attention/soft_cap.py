"""Attention with soft-capped logits. No fused kernel has that, so it runs in blocks of queries."""

from __future__ import annotations

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

_BLOCK_QUERIES = 256


def capped(logits: Tensor, cap: float) -> Tensor:
    return (logits / cap).tanh_() * cap


def capped_attention(
    cap: float,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    allowed: Tensor | None,
    causal: bool,
    dropout: float,
    scale: float,
) -> Tensor:
    """Like `grouped_attention`, with a cap. The backward pass recomputes each block's softmax."""

    def block(query: Tensor, key: Tensor, value: Tensor, allowed: Tensor | None) -> Tensor:
        by_group = query.unflatten(1, (key.size(1), -1))
        # [batch, groups, heads, queries, size] @ [batch, groups, 1, size, keys]
        logits = capped(((by_group * scale) @ key[:, :, None].mT).float(), cap).flatten(1, 2)
        if causal:
            queries, keys = logits.shape[2:]
            allowed = logits.new_ones(queries, keys, dtype=torch.bool).tril_(keys - queries)
        if allowed is not None:
            logits = logits.masked_fill(~allowed, -torch.inf)
        weights = F.dropout(logits.softmax(-1).to(value.dtype), dropout)
        # [batch, groups, heads, queries, keys] @ [batch, groups, 1, keys, size]
        return (weights.unflatten(1, by_group.shape[1:3]) @ value[:, :, None]).flatten(1, 2)

    if allowed is not None:
        allowed = allowed.expand(-1, -1, query.size(2), -1)
    recomputed = partial(checkpoint, block, use_reentrant=False, preserve_rng_state=dropout > 0)
    outputs, offset = [], key.size(2) - query.size(2)
    for number, own in enumerate(query.split(_BLOCK_QUERIES, 2)):
        rows = slice(number * _BLOCK_QUERIES, number * _BLOCK_QUERIES + own.size(2))
        keys = slice(offset + rows.stop if causal else None)
        mask = None if allowed is None else allowed[:, :, rows]
        outputs.append(recomputed(own, key[:, :, keys], value[:, :, keys], mask))
    return torch.cat(outputs, 2)
