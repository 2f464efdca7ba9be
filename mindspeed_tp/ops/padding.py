"""Pads runs of rows to one size, for kernels and collectives that need that."""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mindspeed_tp.layout import Split


class Padding(NamedTuple):
    """Each rank's rows of `split` lie at the start of a slot of `size` rows. The rest is zeros."""

    split: Split
    size: int

    @property
    def are_full(self) -> bool:
        return self.size * self.split.ranks == self.split.total

    @property
    def _padded_at_the_end(self) -> bool:
        return all(size == self.size for size in self.split.sizes[:-1])

    def pad(self, own: Tensor) -> Tensor:
        """One rank's rows to its slot."""
        return with_rows(own, self.size)

    def spread(self, whole: Tensor) -> Tensor:
        """All rows to all slots."""
        if self._padded_at_the_end:
            return with_rows(whole, self.size * self.split.ranks)
        return torch.cat([self.pad(run) for run in whole.split(self.split.sizes)])

    def compact(self, slots: Tensor) -> Tensor:
        """All slots to all rows."""
        if self._padded_at_the_end:
            return slots[: self.split.total]
        pieces = slots.split([n for size in self.split.sizes for n in (size, self.size - size)])
        return torch.cat(pieces[::2])


def with_rows(x: Tensor, rows: int) -> Tensor:
    """`x`, and zeros after it."""
    return x if len(x) == rows else F.pad(x, (0, 0) * (x.dim() - 1) + (0, rows - len(x)))
