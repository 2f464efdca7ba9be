"""Unpacks a rank's fused QKV activations, and fetches the K and V that another rank owns."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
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

    def __init__(self, layout: HeadLayout, group: ProcessGroup, tokens: int | None = None) -> None:
        """Only the first `tokens` rows travel, since some ranks may lack the spare rows."""
        rank, sources = group.rank(), layout.kv_sources
        self._group, self._width, self._tokens = group, 2 * layout.head_size, slice(tokens)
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
        outgoing = fused.new_empty(
            (sum(self._readers), *fused[self._tokens].shape[:-1], self._width)
        )
        if self.columns:
            outgoing.copy_(self._kv_columns(fused))
        self._in_flight = all_to_all(outgoing, self._readers, self._source, self._group)

    def send_gradient(self, key: Tensor, value: Tensor) -> None:
        """Sends the gradients of this rank's last KV group to the rank that owns it, if any."""
        key, value = key[self._tokens], value[self._tokens]
        outgoing = key.new_empty((sum(self._source), *key.shape[:-1], self._width))
        if any(self._source):
            torch.cat([key, value], dim=-1, out=outgoing[0])
        self._in_flight = all_to_all(outgoing, self._source, self._readers, self._group)

    def receive(self) -> Tensor:
        pending, self._in_flight = self._in_flight, None
        assert pending is not None
        return pending.wait()

    def add_returned_gradient(self, fused_gradient: Tensor) -> None:
        for returned in self.receive().unbind():
            self._kv_columns(fused_gradient).add_(returned)

    def _kv_columns(self, fused: Tensor) -> Tensor:
        return fused[self._tokens, ..., self.columns.start : self.columns.stop]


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
        (rows, batch, width), size = fused.shape, layout.head_size
        ctx.exchange, ctx.gemm_overlaps = exchange, exchange is not None and exchange.started
        if exchange and not ctx.gemm_overlaps:
            exchange.send(fused)
        ctx.blocks = layout.qkv_blocks[rank]
        blocks = fused.view(rows, batch, width // size, size).split_with_sizes(ctx.blocks, 2)
        queries, keys, values = blocks[0::3], blocks[1::3], blocks[2::3]
        for arrived in exchange.receive().unbind() if exchange else ():
            if spare := rows - arrived.size(0):
                arrived = F.pad(arrived, (0, 0, 0, 0, 0, spare))
            keys += (arrived[:, :, None, :size],)
            values += (arrived[:, :, None, size:],)
        # Attention saves V, and as a view it would keep Q and K from before RoPE alive.
        return _joined(queries), _joined(keys), torch.cat(values, dim=2)

    @staticmethod
    @no_double_backward
    def backward(
        ctx: Any, _: object, query: Tensor, key: Tensor, value: Tensor
    ) -> tuple[Tensor | None, ...]:
        if ctx.exchange:
            ctx.exchange.send_gradient(key[:, :, -1], value[:, :, -1])
        queries = query.split_with_sizes(ctx.blocks[0::3], 2)
        ones = [1] * len(queries)
        groups = zip(
            queries, key.split_with_sizes(ones, 2), value.split_with_sizes(ones, 2), strict=True
        )
        fused = _joined(sum(groups, ())[: len(ctx.blocks)]).flatten(2)
        if ctx.exchange and not ctx.gemm_overlaps:
            ctx.exchange.add_returned_gradient(fused)
        return fused, None, None, None


def _joined(heads: tuple[Tensor, ...]) -> Tensor:
    return torch.cat(heads, dim=2) if len(heads) > 1 else heads[0]
