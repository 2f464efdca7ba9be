"""Pads each rank's rows to a common size, for kernels and collectives that need equal sizes."""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mindspeed_tp.layout import Split


class Padding(NamedTuple):
    """A layout in which each rank's rows of `split` are followed by zeros, up to `size` rows."""

    split: Split
    size: int

    @property
    def is_empty(self) -> bool:
        return self.size * self.split.ranks == self.split.total

    @property
    def _padded_at_the_end(self) -> bool:
        return all(size == self.size for size in self.split.sizes[:-1])

    def pad(self, own: Tensor) -> Tensor:
        """Pads one rank's rows to `size`."""
        return with_rows(own, self.size)

    def spread(self, whole: Tensor) -> Tensor:
        """Inserts every rank's padding: `[split.total, ...]` to `[ranks x size, ...]`."""
        if self._padded_at_the_end:
            return with_rows(whole, self.size * self.split.ranks)
        return torch.cat([self.pad(run) for run in whole.split(self.split.sizes)])

    def compact(self, padded: Tensor) -> Tensor:
        """Removes every rank's padding: `[ranks x size, ...]` to `[split.total, ...]`."""
        if self._padded_at_the_end:
            return padded[: self.split.total]
        pieces = padded.split([n for size in self.split.sizes for n in (size, self.size - size)])
        return torch.cat(pieces[::2])


def with_rows(x: Tensor, rows: int) -> Tensor:
    """Appends rows of zeros to `x`, up to `rows` in all."""
    return x if len(x) == rows else F.pad(x, (0, 0) * (x.dim() - 1) + (0, rows - len(x)))


def with_last_row_repeated(x: Tensor, rows: int) -> Tensor:
    """Like `with_rows`, but appends copies of the last row, if there is one."""
    if len(x) in (0, rows):
        return with_rows(x, rows)
    return torch.cat([x, x[-1:].detach().expand(rows - len(x), *x.shape[1:])])
