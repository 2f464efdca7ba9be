"""Attention, split by query head."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from math import gcd
from typing import ClassVar

from mindspeed_tp.layout.split import Split


@dataclass(frozen=True)
class KVGroupPart:
    """The part of one KV group that lies on one rank."""

    group: int
    heads: int
    owns_kv: bool


@dataclass(frozen=True)
class HeadLayout:
    """Gives each rank a range of query heads. A KV group's K and V lie with its last query head.

    Megatron's fused QKV rows run `q q q k v | q q q k v | ...`, so every shard is one row range,
    every row has one owner, and a rank lacks the K/V of at most one group: its last.
    With an output gate they run `q q q g g g k v`, and a head's gate lies with its query.
    """

    heads: Split
    groups: int
    head_size: int
    output_gate: bool = False

    @property
    def blocks_per_head(self) -> int:
        """How many blocks of `head_size` rows a query head has in the fused QKV weight."""
        return 2 if self.output_gate else 1

    @property
    def heads_per_group(self) -> int:
        return self.heads.total // self.groups

    #: Whether a head's weights lie on several ranks.
    splits_heads: ClassVar[bool] = False

    @property
    def may_balance(self) -> bool:
        """Whether attention load balancing may apply. It never does with equal shards."""
        return not self.heads.even

    @cached_property
    def heads_by_rank(self) -> tuple[range, ...]:
        """For each rank, the heads whose queries, keys and values it gets."""
        return tuple(self.heads.rows(rank) for rank in range(self.heads.ranks))

    def head_group_of(self, rank: int) -> range:
        """Returns the ranks that hold the same heads as `rank`."""
        return range(rank, rank + 1)

    def features(self, per_head: int) -> Split:
        """Returns the split of a linear layer that has `per_head` features for each head."""
        return self.heads.scaled(per_head)

    def head_features(self, rank: int, total: int) -> range:
        """Returns the features of the heads of `rank`, where all heads together have `total`."""
        size = total // self.heads.total
        return range(self.heads_by_rank[rank].start * size, self.heads_by_rank[rank].stop * size)

    def groups_of(self, heads: range) -> range:
        return range(heads[0] // self.heads_per_group, heads[-1] // self.heads_per_group + 1)

    def group_sizes(self, heads: range) -> list[int]:
        """Returns how many of `heads` lie in each of the KV groups that they touch."""
        return [part.heads for part in self._kv_parts(heads)]

    def kv_copies(self, heads: range) -> list[int]:
        """Returns how often to repeat each group's K and V so that all serve equally many heads."""
        sizes = self.group_sizes(heads)
        return [size // gcd(*sizes) for size in sizes]

    @cached_property
    def kv_parts(self) -> tuple[tuple[KVGroupPart, ...], ...]:
        """For each rank, its part of each KV group in which it has query heads."""
        return tuple(map(self._kv_parts, self.heads_by_rank))

    def _kv_parts(self, heads: range) -> tuple[KVGroupPart, ...]:
        size = self.heads_per_group
        kv_parts = []
        for group in self.groups_of(heads):
            start, stop = group * size, (group + 1) * size
            count = min(stop, heads.stop) - max(start, heads.start)
            kv_parts.append(KVGroupPart(group, count, owns_kv=stop <= heads.stop))
        return tuple(kv_parts)

    @cached_property
    def kv_sources(self) -> tuple[int | None, ...]:
        """For each rank, the rank that sends it the K/V of its last group, if any must."""
        owners = {
            part.group: rank
            for rank, kv_parts in enumerate(self.kv_parts)
            for part in kv_parts
            if part.owns_kv
        }
        return tuple(None if last.owns_kv else owners[last.group] for *_, last in self.kv_parts)

    @cached_property
    def groups_span_ranks(self) -> bool:
        return any(source is not None for source in self.kv_sources)

    def owned_groups(self, rank: int) -> list[int]:
        return [part.group for part in self.kv_parts[rank] if part.owns_kv]

    @cached_property
    def qkv_ranges(self) -> tuple[tuple[range, ...], ...]:
        """For each rank, the rows of the fused QKV weight that it holds."""
        return tuple(self._qkv_rows(rank) for rank in range(self.heads.ranks))

    @cached_property
    def qkv(self) -> Split:
        """How many rows of the fused QKV weight each rank holds."""
        return Split(tuple(sum(map(len, ranges)) for ranges in self.qkv_ranges))

    @cached_property
    def qkv_blocks(self) -> tuple[tuple[int, ...], ...]:
        """For each rank, the lengths of its runs of Q, K and V in turn, in units of `head_size`."""
        return tuple(
            tuple(
                count
                for part in parts
                for count in (part.heads * self.blocks_per_head, *[1, 1] * part.owns_kv)
            )
            for parts in self.kv_parts
        )

    def _qkv_rows(self, rank: int) -> tuple[range, ...]:
        size, first_head = self.heads_per_group, self.heads.starts[rank]
        per_group, runs = size * self.blocks_per_head + 2, list[range]()
        for part in self.kv_parts[rank]:
            start = part.group * per_group + max(first_head - part.group * size, 0)
            blocks = [(start + kind * size, part.heads) for kind in range(self.blocks_per_head)]
            if part.owns_kv:
                blocks.append(((part.group + 1) * per_group - 2, 2))
            for first, count in blocks:
                rows = range(first * self.head_size, (first + count) * self.head_size)
                joins = runs and runs[-1].stop == rows.start
                runs.append(range(runs.pop().start, rows.stop) if joins else rows)
        return tuple(runs)

    @cached_property
    def projection(self) -> Split:
        """The split of the output projection's input features."""
        return self.features(self.head_size)
