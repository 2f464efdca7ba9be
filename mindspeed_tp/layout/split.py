"""`Split`, the sizes into which one dimension is divided over the ranks."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

_LOGITS_ALIGNMENT = 8


def logits_width(tokens: int, ranks: int) -> int:
    """Returns the width of a model's logits on every rank, with padding ("spare columns").

    It depends on nothing else, so that the logits of two models with one vocabulary line up.
    """
    if tokens % ranks == 0:
        return tokens // ranks
    width = -(-tokens // (ranks * _LOGITS_ALIGNMENT)) * _LOGITS_ALIGNMENT
    # A shard must not be as wide as gathered logits, which are known by their width.
    return width + _LOGITS_ALIGNMENT if width == tokens else width


@dataclass(frozen=True)
class Split:
    """Consecutive ranges of a dimension: rank `r` holds `sizes[r]` rows from `starts[r]` on."""

    sizes: tuple[int, ...]

    @classmethod
    def balanced(cls, total: int, ranks: int) -> Split:
        """Sizes within one of each other, the first ranks taking more: 10 on 4 is 3, 3, 2, 2."""
        size, remainder = divmod(total, ranks)
        return cls((size + 1,) * remainder + (size,) * (ranks - remainder))

    @classmethod
    def by_speed(cls, total: int, speeds: Sequence[int]) -> Split:
        """The sizes with which the slowest rank is done soonest: 10 at speeds 2, 1 is 7, 3.

        Every rank gets a row, if there are enough.
        """
        ranks = range(len(speeds))
        if total <= len(speeds):
            return cls.balanced(total, len(speeds))
        sizes = [max((total - len(speeds)) * speed // sum(speeds), 1) for speed in speeds]
        for _ in range(total - sum(sizes)):
            sizes[min(ranks, key=lambda rank: (sizes[rank] + 1) / speeds[rank])] += 1
        return cls(tuple(sizes))

    @classmethod
    def of_sequence(cls, length: int, ranks: int) -> Split:
        """Each rank gets ceil(length / ranks), and the last the rest: 10 on 4 is 3, 3, 3, 1.

        Padding for an equal-size collective then sits at the very end, and needs no compacting.
        Where the last rank would get no row, the split is balanced instead.
        """
        each = -(-length // ranks)
        rest = length - each * (ranks - 1)
        return cls((each,) * (ranks - 1) + (rest,)) if rest > 0 else cls.balanced(length, ranks)

    @classmethod
    def of_vocabulary(cls, tokens: int, ranks: int) -> Split:
        """Rank `r` begins at `r` x `logits_width`, and may get none: 41 on 4 is 16, 16, 9, 0."""
        width = logits_width(tokens, ranks)
        return cls(tuple(min(max(tokens - rank * width, 0), width) for rank in range(ranks)))

    @cached_property
    def starts(self) -> tuple[int, ...]:
        return tuple(accumulate(self.sizes[:-1], initial=0))

    @cached_property
    def total(self) -> int:
        return sum(self.sizes)

    @cached_property
    def largest(self) -> int:
        return max(self.sizes)

    @property
    def ranks(self) -> int:
        return len(self.sizes)

    @cached_property
    def even(self) -> bool:
        return self.largest * self.ranks == self.total

    def rows(self, rank: int) -> range:
        return range(self.starts[rank], self.starts[rank] + self.sizes[rank])

    def owners(self, rows: range) -> range:
        """Returns the ranks from the owner of the first of `rows` to the owner of the last."""
        return range(bisect_right(self.starts, rows[0]) - 1, bisect_right(self.starts, rows[-1]))

    def scaled(self, factor: int) -> Split:
        return Split(tuple(size * factor for size in self.sizes))
