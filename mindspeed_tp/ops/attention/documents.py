"""Attention within each document of a packed sequence, in one kernel call or in one for each."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mindspeed_tp.backends.from_host import to_device
from mindspeed_tp.backends.kernels.packed_attention import Ends
from mindspeed_tp.layout.queries import Document, Spans
from mindspeed_tp.ops.attention.masks import EVERYTHING, Window
from mindspeed_tp.ops.parts import rows_of
from mindspeed_tp.ops.pass_cache import cached_for


def one_by_one(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    documents: Sequence[Document],
    attend: Callable[[Tensor, Tensor, Tensor, Spans], Tensor],
) -> Tensor:
    """Attends per document: `[rows, batch, heads, size]` to `[rows, batch, heads x size]`."""
    keys, width = [each.keys for each in documents], query.size(2) * value.size(-1)
    queries = query.split([each.rows for each in documents])
    outputs = []
    inputs = queries, rows_of(key, keys), rows_of(value, keys)
    for each, q, k, v in zip(documents, *inputs, strict=True):
        if each.spans:
            outputs.append(attend(q[: each.queries], k, v, each.spans))
        if each.padding:
            outputs.append(query.new_zeros(each.padding, query.size(1), width))
    return torch.cat(outputs)


class Rows(NamedTuple):
    """The row ranges that a packed kernel takes as its sequences."""

    ends: Ends
    #: The indices of those rows, or None for all rows.
    picked: Tensor | None

    def of(self, tensor: Tensor) -> Tensor:
        return tensor if self.picked is None else tensor.index_select(0, self.picked)

    def put_back(self, taken: Tensor, total: int) -> Tensor:
        """Inverts `of`: returns `total` rows, with zeros in those that were not picked."""
        if self.picked is None:
            return taken
        return taken.new_zeros(total, *taken.shape[1:]).index_copy(0, self.picked, taken)


def packed_rows(
    documents: tuple[Document, ...], window: Window, query: Tensor, key: Tensor
) -> tuple[Rows, Rows] | None:
    """Picks query and key rows so that each sequence's last query aligns with its last key.

    Returns None if the window does not allow that, or if there is only padding.
    """

    def plan() -> tuple[Rows, Rows] | None:
        queries, keys, row = [], [], 0
        for each in documents:
            ends_early = any(span.stop < len(each.keys) for span in each.spans)
            if ends_early and window[1] != 0 and window != EVERYTHING:
                return None
            for span in each.spans:
                first = 0 if window[0] < 0 else max(span.start - window[0], 0)
                keys.append(each.keys[first : span.stop if window[1] == 0 else None])
                queries.append(range(row, row + len(span)))
                row += len(span)
            row += each.padding
        return (_rows(queries, query), _rows(keys, key)) if queries else None

    return cached_for((), ("packed", documents, window, len(query), len(key)), plan)


def _rows(runs: list[range], tensor: Tensor) -> Rows:
    bounds = Ends.of(list(map(len, runs)), tensor.device)
    if runs[-1].stop == len(tensor) and [run.stop for run in runs] == bounds.on_host:
        return Rows(bounds, None)
    index = torch.cat([torch.arange(run.start, run.stop, device="cpu") for run in runs])
    return Rows(bounds, to_device(index, tensor.device))
