"""Attention whose logits are capped. No fused kernel has that, so it goes in blocks of queries."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

_QUERIES = 256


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
    """As `grouped_attention`. The backward pass forms each block's probabilities again."""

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
    outputs, offset = [], key.size(2) - query.size(2)
    for number, own in enumerate(query.split(_QUERIES, 2)):
        rows = slice(number * _QUERIES, number * _QUERIES + own.size(2))
        keys = slice(offset + rows.stop if causal else None)
        inputs = (
            own,
            key[:, :, keys],
            value[:, :, keys],
            None if allowed is None else allowed[:, :, rows],
        )
        outputs.append(
            checkpoint(block, *inputs, use_reentrant=False, preserve_rng_state=dropout > 0)
        )
    return torch.cat(outputs, 2)
