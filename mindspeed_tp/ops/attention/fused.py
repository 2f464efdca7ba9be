"""Attention on the fused kernels for any range of query heads, even with partial KV groups."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby

import torch
from torch import Tensor

from mindspeed_tp.backends.kernels import packed_attention
from mindspeed_tp.backends.kernels.attention import grouped_attention
from mindspeed_tp.layout.queries import Document, Spans
from mindspeed_tp.ops.attention import alibi
from mindspeed_tp.ops.attention.documents import one_by_one, packed_rows
from mindspeed_tp.ops.attention.masks import Mask
from mindspeed_tp.ops.attention.sinks import with_sinks
from mindspeed_tp.ops.attention.soft_cap import capped_attention
from mindspeed_tp.ops.attention.tiles import blocks
from mindspeed_tp.ops.parts import rows_of


@dataclass(frozen=True)
class FusedAttention:
    """Attention from `[rows, batch, heads, size]` inputs to `[rows, batch, heads x size]`."""

    #: The number of query heads for each K/V head.
    group_sizes: list[int]
    scale: float
    dropout: float
    #: These two have one entry per query head.
    sinks: Tensor | None = None
    alibi_slopes: Tensor | None = None
    soft_cap: float | None = None

    def attend(
        self, mask: Mask, query: Tensor, key: Tensor, value: Tensor, documents: tuple[Document, ...]
    ) -> Tensor:
        """Attends within each document under `mask`. Several documents need a batch size of 1."""
        if self.alibi_slopes is not None:
            query, key = alibi.with_position_bias(query, key, self.alibi_slopes, documents)
        first = documents[0]
        is_one = len(documents) == 1 and not first.padding and len(first.keys) == len(key)
        # For a window, or a causal mask that is not square, Ascend's attention needs a matrix.
        needs_matrix = mask.window or (mask.causal and 1 < len(query) < len(key))
        # On an H100 torch's attention takes cuDNN, which builds a graph for each new length.
        is_plain = is_one and not (needs_matrix or mask.packed)
        output = None if is_plain else self._packed(mask, query, key, value, documents)
        if output is not None:
            return output
        if is_one:
            return self._in_blocks(mask, query, key, value, first.spans)
        return one_by_one(query, key, value, documents, partial(self._in_blocks, mask))

    def _packed(
        self, mask: Mask, query: Tensor, key: Tensor, value: Tensor, documents: tuple[Document, ...]
    ) -> Tensor | None:
        """Attends with the packed kernel, or returns None if that cannot take these inputs."""
        batch = query.size(1)
        runs = batch * sum(len(each.spans) for each in documents)
        tokens = batch * sum(len(each.keys) * len(each.spans) for each in documents)
        fits = packed_attention.fits(query, value, self.dropout, runs, tokens)
        if not fits or self.sinks is not None or self.soft_cap:
            return None
        documents = tuple(each.moved(n * len(key)) for n in range(batch) for each in documents)
        query, key, value = (end_to_end(each)[:, 0] for each in (query, key, value))
        if (rows := packed_rows(documents, mask.reach, query, key)) is None:
            return None
        queries, keys = rows
        options = queries.ends, keys.ends, mask.reach, self.dropout, self.scale
        outputs = [
            packed_attention.packed_attention(q, k, v, *options).flatten(1)
            for q, k, v in self._calls(queries.of(query), keys.of(key), keys.of(value))
        ]
        return side_by_side(queries.put_back(_cat(outputs, 1), len(query)), batch)

    def _in_blocks(
        self, mask: Mask, query: Tensor, key: Tensor, value: Tensor, spans: Spans
    ) -> Tensor:
        counts, keys, masks = map(list, zip(*blocks(mask, spans, key), strict=True))
        masks = [replace(each, packed=mask.packed and each.allowed is None) for each in masks]
        pieces = masks, _split(query, counts, 0), rows_of(key, keys), rows_of(value, keys)
        return _cat(list(map(self._block, *pieces)), 0)

    def _block(self, mask: Mask, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Attends for one block of queries. A causal mask aligns the last query and key."""
        if self.sinks is not None:
            q, k, v, mask = with_sinks(query, key, value, mask, self.sinks, self.scale)
            whole = Document(range(len(k)), (range(len(k) - len(q), len(k)),))
            return replace(self, sinks=None).attend(mask, q, k, v, (whole,))[-len(query) :]
        query, key, value = (tensor.permute(1, 2, 0, 3) for tensor in (query, key, value))
        if mask.blind is not None and not mask.blind_give_zeros:
            query = query.masked_fill(mask.blind, 0)
        kernel = partial(capped_attention, self.soft_cap) if self.soft_cap else grouped_attention
        outputs, first = [], 0
        for q, k, v in self._calls(query, key, value):
            allowed = mask.of_heads(range(first, first + q.size(1))).allowed
            output = kernel(q, k, v, allowed, mask.causal, self.dropout, self.scale)
            outputs.append(output.permute(2, 0, 1, 3).flatten(2))
            first += q.size(1)
        return mask.without_blind(_cat(outputs, 2))

    def _calls(self, query: Tensor, key: Tensor, value: Tensor) -> list[tuple[Tensor, ...]]:
        """Splits the heads into at most three kernel calls, each with KV groups of one size."""
        runs = [(size, len(list(run))) for size, run in groupby(self.group_sizes)]
        heads, groups = [size * count for size, count in runs], [count for _, count in runs]
        cuts = _split(query, heads, 1), _split(key, groups, 1), _split(value, groups, 1)
        return list(zip(*cuts, strict=True))


def end_to_end(tensor: Tensor) -> Tensor:
    """Reshapes `[rows, batch, ...]` to `[batch x rows, 1, ...]`."""
    return tensor.transpose(0, 1).flatten(0, 1)[:, None]


def side_by_side(output: Tensor, batch: int) -> Tensor:
    """Reshapes `[batch x rows, ...]` to `[rows, batch, features]`."""
    return output.view(batch, len(output) // batch, -1).transpose(0, 1).contiguous()


def _split(tensor: Tensor, sizes: list[int], dim: int) -> tuple[Tensor, ...]:
    return tensor.split(sizes, dim) if len(sizes) > 1 else (tensor,)


def _cat(tensors: list[Tensor], dim: int) -> Tensor:
    return torch.cat(tensors, dim) if len(tensors) > 1 else tensors[0]
