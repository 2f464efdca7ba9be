"""Unpacks a rank's fused QKV activations, and fetches the K and V that another rank owns."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from mindspeed_tp.collectives.double_backward import no_double_backward
from mindspeed_tp.collectives.transfers import Pending, all_to_all
from mindspeed_tp.layout import HeadLayout


class KVExchange:
    """Sends the K and V of a KV group to the other ranks that have query heads of that group.

    It serves one attention call, with one `all_to_all_single` each way. The QKV GEMM can overlap
    both: it computes `columns` first and calls `send`, and in backward it uses them last, after
    `add_returned_gradient`.
    """

    def __init__(self, layout: HeadLayout, group: ProcessGroup) -> None:
        rank, sources = group.rank(), layout.kv_sources
        self._group, self._width = group, 2 * layout.head_size
        self._readers = [int(source == rank) for source in sources]
        self._source = [int(peer == sources[rank]) for peer in range(group.size())]
        # Only a rank's first group can have begun on earlier ranks.
        start = layout.kv_parts[rank][0].heads * layout.blocks_per_head * layout.head_size
        self.columns = range(start, start + self._width) if any(self._readers) else range(0)
        self._in_flight: Pending | None = None

    @property
    def started(self) -> bool:
        return self._in_flight is not None

    def send(self, fused: Tensor) -> None:
        outgoing = fused.new_empty((sum(self._readers), *fused.shape[:-1], self._width))
        if self.columns:
            outgoing.copy_(self._kv_columns(fused))
        self._in_flight = all_to_all(outgoing, self._readers, self._source, self._group)

    def send_gradient(self, key: Tensor, value: Tensor) -> None:
        """Sends the gradients of this rank's last KV group to the rank that owns it, if any."""
        outgoing = key.new_empty((sum(self._source), *key.shape[:-1], self._width))
        if len(outgoing):
            torch.cat([key, value], dim=-1, out=outgoing[0])
        self._in_flight = all_to_all(outgoing, self._source, self._readers, self._group)

    def receive(self) -> Tensor:
        pending, self._in_flight = self._in_flight, None
        assert pending is not None
        return pending.wait()

    def add_returned_gradient(self, fused_gradient: Tensor) -> None:
        for returned in self.receive():
            self._kv_columns(fused_gradient).add_(returned)

    def _kv_columns(self, fused: Tensor) -> Tensor:
        return fused[..., self.columns.start : self.columns.stop]


def unpack_qkv(
    fused: Tensor, layout: HeadLayout, rank: int, exchange: KVExchange | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Unpacks `[sequence, batch, features]` into Q, K and V of `[sequence, batch, heads, size]`.

    K and V have one head for each KV group that this rank has query heads of. With an output gate,
    Q still holds the gates: see `separate_gates`.
    """
    return _UnpackQKV.apply(fused, layout, rank, exchange)


def separate_gates(query: Tensor, layout: HeadLayout, rank: int) -> tuple[Tensor, Tensor]:
    """Splits the Q of `unpack_qkv` into queries and gates, each with half of its heads."""
    runs = query.split([part.heads for part in layout.kv_parts[rank] for _ in range(2)], dim=2)
    return torch.cat(runs[::2], dim=2), torch.cat(runs[1::2], dim=2)


class _UnpackQKV(torch.autograd.Function):
    """One autograd node for Q, K and V, so that a rank that receives nothing joins the backward."""

    @staticmethod
    def forward(
        ctx: Any, fused: Tensor, layout: HeadLayout, rank: int, exchange: KVExchange | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        ctx.layout, ctx.rank, ctx.exchange, ctx.shape = layout, rank, exchange, fused.shape
        ctx.gemm_overlaps = exchange is not None and exchange.started
        if exchange and not exchange.started:
            exchange.send(fused)
        parts = list(_parts(fused, layout, rank))
        query = torch.cat([heads for heads, _ in parts], dim=2)
        pairs = [pair for _, pair in parts if pair is not None]
        if exchange:
            pairs.extend(exchange.receive().unflatten(-1, (2, layout.head_size)))
        key, value = (torch.stack([pair[:, :, i] for pair in pairs], dim=2) for i in (0, 1))
        return query, key, value

    @staticmethod
    @no_double_backward
    def backward(
        ctx: Any, _: object, query: Tensor, key: Tensor, value: Tensor
    ) -> tuple[Tensor | None, ...]:
        if ctx.exchange:
            ctx.exchange.send_gradient(key[:, :, -1], value[:, :, -1])
        fused = query.new_empty(ctx.shape)
        parts = list(_parts(fused, ctx.layout, ctx.rank))
        queries = query.split([heads.size(2) for heads, _ in parts], dim=2)
        for index, (heads, pair) in enumerate(parts):
            heads.copy_(queries[index])
            if pair is not None:
                pair[:, :, 0], pair[:, :, 1] = key[:, :, index], value[:, :, index]
        if ctx.exchange and not ctx.gemm_overlaps:
            ctx.exchange.add_returned_gradient(fused)
        return fused, None, None, None


def _parts(fused: Tensor, layout: HeadLayout, rank: int) -> Iterator[tuple[Tensor, Tensor | None]]:
    """Yields views of each KV group's query heads, and of its K and V if this rank owns them."""
    blocks, start = fused.unflatten(-1, (-1, layout.head_size)), 0
    for part in layout.kv_parts[rank]:
        stop = start + part.heads * layout.blocks_per_head
        yield blocks[:, :, start:stop], blocks[:, :, stop : stop + 2] if part.owns_kv else None
        start = stop + 2
