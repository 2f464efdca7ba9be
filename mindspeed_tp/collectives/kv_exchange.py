"""Cuts a rank's fused QKV activations apart, and fetches the K/V that it does not own."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from mindspeed_tp.collectives.strategies import Pending, new_rows
from mindspeed_tp.layout import HeadLayout


def unpack_qkv(
    fused: Tensor, layout: HeadLayout, group: ProcessGroup
) -> tuple[Tensor, Tensor, Tensor]:
    """`[sequence, batch, rows]` to query, key and value, each `[sequence, batch, heads, size]`.

    Key and value have one head for each group that this rank has query heads of.
    """
    return _UnpackQKV.apply(fused.unflatten(-1, (-1, layout.head_size)), layout, group)


class _UnpackQKV(torch.autograd.Function):
    """One node for all three, so that a rank which receives nothing still joins the backward."""

    @staticmethod
    def forward(
        ctx: Any, blocks: Tensor, layout: HeadLayout, group: ProcessGroup
    ) -> tuple[Tensor, Tensor, Tensor]:
        ctx.layout, ctx.group, ctx.shape = layout, group, blocks.shape
        parts = list(_parts(blocks, layout, group.rank()))
        pairs = [pair for _, pair in parts if pair is not None]

        exchange = None
        if layout.groups_span_ranks:
            readers, source = _peers(layout, group.rank())
            # Only a rank's first group can have begun on earlier ranks.
            outgoing = _repeat(pairs[0], sum(readers)) if pairs else _no_pairs(blocks)
            exchange = _exchange(outgoing, readers, source, group)
        query = torch.cat([heads for heads, _ in parts], dim=2)
        if exchange is not None:
            pairs.extend(exchange.wait())
        key, value = (torch.stack([pair[:, :, i] for pair in pairs], dim=2) for i in (0, 1))
        return query, key, value

    @staticmethod
    def backward(ctx: Any, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, None, None]:
        layout, group = ctx.layout, ctx.group
        blocks = query.new_empty(ctx.shape)
        parts = list(_parts(blocks, layout, group.rank()))

        exchange = None
        if layout.groups_span_ranks:
            readers, source = _peers(layout, group.rank())
            outgoing = _no_pairs(blocks)
            if any(source):
                outgoing = torch.stack([key[:, :, -1], value[:, :, -1]], dim=2)[None]
            exchange = _exchange(outgoing, source, readers, group)
        queries = query.split([heads.size(2) for heads, _ in parts], dim=2)
        for index, (heads, pair) in enumerate(parts):
            heads.copy_(queries[index])
            if pair is not None:
                pair[:, :, 0], pair[:, :, 1] = key[:, :, index], value[:, :, index]
        if exchange is not None and len(returned := exchange.wait()):
            _, first_pair = parts[0]
            assert first_pair is not None
            first_pair += returned.sum(0)
        return blocks, None, None


def _parts(blocks: Tensor, layout: HeadLayout, rank: int) -> Iterator[tuple[Tensor, Tensor | None]]:
    """For each of the rank's groups, views of its query heads and, if it is here, its K/V pair."""
    start = 0
    for share in layout.shares[rank]:
        stop = start + share.heads
        yield blocks[:, :, start:stop], blocks[:, :, stop : stop + 2] if share.owns_kv else None
        start = stop + 2


def _peers(layout: HeadLayout, rank: int) -> tuple[list[int], list[int]]:
    """Per rank, 1 or 0: who reads this rank's K/V, and whose K/V this rank reads."""
    sources = layout.kv_sources
    readers = [int(source == rank) for source in sources]
    return readers, [int(peer == sources[rank]) for peer in range(len(sources))]


def _repeat(pair: Tensor, copies: int) -> Tensor:
    return pair.expand(copies, *pair.shape).contiguous()


def _no_pairs(blocks: Tensor) -> Tensor:
    sequence, batch, _, head_size = blocks.shape
    return blocks.new_empty((0, sequence, batch, 2, head_size))


def _exchange(outgoing: Tensor, to: list[int], source: list[int], group: ProcessGroup) -> Pending:
    incoming = new_rows(outgoing, sum(source))
    work = dist.all_to_all_single(incoming, outgoing, source, to, group, async_op=True)
    return Pending([work], lambda: incoming)
