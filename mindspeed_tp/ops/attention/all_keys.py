"""Gathers keys and values over the context-parallel `peers`, and locates this rank's queries."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from mindspeed_tp.collectives.context_parallel import gather_by_rank, in_token_order, own_positions
from mindspeed_tp.layout.queries import Document, Spans, within
from mindspeed_tp.ops.attention.masks import Packing, lengths_and_padding, read_bounds
from mindspeed_tp.ops.pass_cache import cached_for


def of_samples(
    queries: int, key: Tensor, value: Tensor, peers: ProcessGroup | None
) -> tuple[Tensor, Tensor, Spans]:
    """Returns the whole sequence's K and V, and the positions of this rank's `queries` rows.

    K and V are `[sequence, batch, heads, size]`. Without `peers`, the queries are the last tokens.
    """
    if peers is None:
        return key, value, (range(key.size(0) - queries, key.size(0)),)
    spans = own_positions(queries * peers.size(), peers)
    whole = in_token_order(gather_by_rank(key, value, peers))
    key, value = whole.split([key.size(-1), value.size(-1)], dim=-1)
    return key, value, spans


def of_packed(
    packing: Packing, key: Tensor, value: Tensor, peers: ProcessGroup | None
) -> tuple[Tensor, Tensor, tuple[Document, ...]]:
    """Like `of_samples` for packed sequences, with the queries' positions for each document."""
    sizes = *read_bounds(packing), key.size(0), peers
    found = cached_for((), sizes, lambda: _documents(*sizes))
    if peers:  # Each document is split into chunks separately.
        by_document = gather_by_rank(key, value, peers).split([each.rows for each in found], dim=1)
        whole = torch.cat(list(map(in_token_order, by_document)))
        key, value = whole.split([key.size(-1), value.size(-1)], dim=-1)
    return key, value, found


def _documents(
    ends: tuple[int, ...], padded_ends: tuple[int, ...], rows: int, peers: ProcessGroup | None
) -> tuple[Document, ...]:
    ranks = peers.size() if peers else 1
    found, start = [], 0
    for tokens, padding in lengths_and_padding(ends, padded_ends, rows * ranks):
        padded = tokens + padding
        spans = within(own_positions(padded, peers) if peers else (range(padded),), range(tokens))
        spare = padded // ranks - sum(map(len, spans))
        found.append(Document(range(start, start + tokens), spans, spare))
        start += padded
    return tuple(found)
