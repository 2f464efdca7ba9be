"""Attention on more ranks than heads."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import ClassVar

from mindspeed_tp.errors import UnsupportedError
from mindspeed_tp.layout.heads import HeadLayout
from mindspeed_tp.layout.split import Split

_KERNEL_UNIT = 8  # An accelerator's fast GEMMs need widths that are multiples of it.


@dataclass(frozen=True)
class HeadGroupLayout(HeadLayout):
    """Splits each head over a head group of neighbouring ranks.

    All ranks of a head group get the head's Q, K and V, and each has some of its columns in the
    output projection. The fused QKV rows are split without regard to heads. `heads` has a 1 for
    the first rank of each head group, and a 0 for the others.
    """

    splits_heads: ClassVar[bool] = True

    qkv_rows: Split = field(kw_only=True)
    #: What FP8 needs each width to be a multiple of.
    unit: int = field(kw_only=True)

    @cached_property
    def head_groups(self) -> Split:
        return Split.balanced(self.heads.ranks, self.heads.total)

    @cached_property
    def heads_by_rank(self) -> tuple[range, ...]:
        by_head = enumerate(self.head_groups.sizes)
        return tuple(range(head, head + 1) for head, size in by_head for _ in range(size))

    def head_group_of(self, rank: int) -> range:
        return self.head_groups.rows(self.heads_by_rank[rank].start)

    def features(self, per_head: int) -> Split:
        members = self.head_groups.largest
        if per_head < members:
            raise UnsupportedError(
                f"Cannot split {self.heads.total} attention heads of {per_head} features over "
                f"{self.heads.ranks} tensor-parallel ranks: each rank needs at least one feature. "
                f"Use a tensor-parallel size of at most {self.heads.total * per_head}."
            )
        units = (max(self.unit, _KERNEL_UNIT), 1)
        unit = next(n for n in units if per_head % n == 0 and per_head >= n * members)
        by_head_group = (
            Split.balanced(per_head // unit, size).scaled(unit) for size in self.head_groups.sizes
        )
        return Split(tuple(size for split in by_head_group for size in split.sizes))

    @cached_property
    def qkv_ranges(self) -> tuple[tuple[range, ...], ...]:
        return tuple((self.qkv_rows.rows(rank),) for rank in range(self.heads.ranks))

    def needed_rows(self, rank: int) -> list[range]:
        """Returns the fused QKV rows that `rank` needs: its head's Q, K and V, and its gates."""
        size, per_group = self.head_size, self.heads_per_group
        group, place = divmod(self.heads_by_rank[rank].start, per_group)
        first = group * (per_group * self.blocks_per_head + 2)
        key = first + per_group * self.blocks_per_head
        rows = [range(block * size, (block + 1) * size) for block in (first + place, key, key + 1)]
        if self.output_gate:
            columns = self.projection.rows(rank)
            start = (first + per_group + place) * size + columns.start % size
            rows.append(range(start, start + len(columns)))
        return rows

    def owned_groups(self, rank: int) -> list[int]:
        """Returns the KV group of the rank's head, although its rows may lie on any ranks."""
        return list(self.groups_of(self.heads_by_rank[rank]))

    @cached_property
    def kv_sources(self) -> tuple[int | None, ...]:
        """None for every rank, since K and V are assembled from `needed_rows` instead."""
        return (None,) * self.heads.ranks
