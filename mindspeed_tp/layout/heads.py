"""Attention, split by query head."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from mindspeed_tp.layout.split import Partition, Split


@dataclass(frozen=True)
class GroupShare:
    """The part of one KV group that lies on one rank."""

    group: int
    heads: int
    owns_kv: bool


@dataclass(frozen=True)
class HeadLayout:
    """Each rank has a run of query heads. A group's K and V lie with its last query head.

    Megatron's fused QKV rows run `q q q k v | q q q k v | ...`, so every shard is one row range,
    every row has one owner, and a rank lacks the K/V of at most one group: its last.
    """

    heads: Split
    groups: int
    head_size: int

    @property
    def heads_per_group(self) -> int:
        return self.heads.total // self.groups

    @cached_property
    def shares(self) -> tuple[tuple[GroupShare, ...], ...]:
        """For each rank, the groups that it has query heads of."""
        return tuple(self._shares(self.heads.rows(rank)) for rank in range(self.heads.ranks))

    def _shares(self, heads: range) -> tuple[GroupShare, ...]:
        size = self.heads_per_group
        shares = []
        for group in range(heads[0] // size, heads[-1] // size + 1):
            start, stop = group * size, (group + 1) * size
            count = min(stop, heads.stop) - max(start, heads.start)
            shares.append(GroupShare(group, count, owns_kv=stop <= heads.stop))
        return tuple(shares)

    @cached_property
    def kv_sources(self) -> tuple[int | None, ...]:
        """For each rank, the rank that sends it the K/V of its last group, if any must."""
        owners = {
            share.group: rank
            for rank, shares in enumerate(self.shares)
            for share in shares
            if share.owns_kv
        }
        return tuple(None if last.owns_kv else owners[last.group] for *_, last in self.shares)

    @cached_property
    def groups_span_ranks(self) -> bool:
        return any(source is not None for source in self.kv_sources)

    def owned_groups(self, rank: int) -> list[int]:
        return [share.group for share in self.shares[rank] if share.owns_kv]

    @cached_property
    def qkv(self) -> Partition:
        """Rows of the fused QKV weight."""
        blocks = (
            heads + 2 * len(self.owned_groups(rank)) for rank, heads in enumerate(self.heads.sizes)
        )
        return Partition.of(Split(tuple(blocks)).scaled(self.head_size))

    @cached_property
    def projection(self) -> Partition:
        """Columns of the output projection's weight."""
        return Partition.of(self.heads.scaled(self.head_size))
