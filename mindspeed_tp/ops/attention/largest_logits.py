"""Each head's largest attention logit, for `qk_clip`. torch's fused kernels do not return it."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor

from mindspeed_tp.layout.queries import Document, Spans
from mindspeed_tp.ops.attention.documents import one_by_one
from mindspeed_tp.ops.attention.masks import Mask
from mindspeed_tp.ops.attention.tiles import blocks

_BLOCK_QUERIES = 512


@torch.no_grad()
def largest_logits(
    mask: Mask, query: Tensor, key: Tensor, documents: tuple[Document, ...]
) -> Tensor:
    """Maps `[rows, batch, heads, size]` inputs to the `[heads]` largest visible products.

    A row of padding counts as 0.
    """
    by_query = one_by_one(query, key, key[..., :1], documents, partial(_in_document, mask))
    return by_query.amax((0, 1))


def _in_document(mask: Mask, query: Tensor, key: Tensor, _: Tensor, spans: Spans) -> Tensor:
    counts, keys, masks = zip(*blocks(mask, spans, key), strict=True)
    pieces = zip(masks, query.split(counts), keys, strict=True)
    return torch.cat([_in_block(each, q, key[run.start : run.stop]) for each, q, run in pieces])


def _in_block(mask: Mask, query: Tensor, key: Tensor) -> Tensor:
    """Returns `[rows, batch, heads]`. A causal mask aligns the last query and key."""
    query, key = query.permute(1, 2, 0, 3), key.permute(1, 2, 3, 0)
    if mask.blind is not None:
        query = query.masked_fill(mask.blind, 0)
    queries, found = query.size(2), []
    for start in range(0, queries, _BLOCK_QUERIES):
        rows = slice(start, start + _BLOCK_QUERIES)
        logits = query[:, :, rows] @ key  # [batch, heads, queries, keys]
        if mask.causal:
            visible = logits.new_ones(logits.shape[2:], dtype=torch.bool)
            logits.masked_fill_(~visible.tril_(key.size(3) - queries + start), -torch.inf)
        if mask.allowed is not None:
            logits.masked_fill_(~mask.allowed.expand(-1, -1, queries, -1)[:, :, rows], -torch.inf)
        found.append(logits.amax(3))
    return torch.cat(found, 2).permute(2, 0, 1)
