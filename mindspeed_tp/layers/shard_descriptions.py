"""Describes an uneven shard to Megatron's distributed checkpoints, in stock's global layout."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import torch
from megatron.core.dist_checkpointing.mapping import (
    LocalNonpersistentObject,
    ReplicaId,
    ShardedTensor,
    ShardedTensorFactory,
)
from torch import Tensor


@dataclass(frozen=True)
class Placement:
    """Where a shard's row ranges lie in a tensor that may be one of a stack of layers."""

    dim: int
    ranges: tuple[range, ...]
    total: int
    stack_shape: tuple[int, ...]
    stack_offset: tuple[int, ...]
    #: Stores each range under a key of its own, as Megatron may do for gate and up.
    suffixes: tuple[str, ...] = ()

    def __call__(
        self, key: str, shard: Tensor, replica_id: ReplicaId, flattened_range: slice | None
    ) -> list[Any]:
        if flattened_range is not None:
            raise ValueError(
                "Save the optimizer as fully_reshardable: flat ranges need even shards."
            )
        if not any(self.ranges):  # A rank may hold no row of a small vocabulary.
            return [LocalNonpersistentObject(shard)]
        pieces = shard.detach().split([len(rows) for rows in self.ranges], self.dim)
        total = self.total // (len(self.suffixes) or 1)
        return [
            self.describe(key + suffix, piece, rows.start % total, total, replica_id)
            for piece, rows, suffix in zip(
                pieces, self.ranges, self.suffixes or ("",) * len(pieces), strict=True
            )
        ]

    def describe(
        self, key: str, piece: Tensor, start: int, total: int, replica_id: ReplicaId
    ) -> ShardedTensor:
        shape, offset = list(piece.shape), [0] * piece.dim()
        shape[self.dim], offset[self.dim] = total, start
        # Real axes of size one: 0.16 fails on prepended ones where shards form no regular grid.
        data = piece[(None,) * len(self.stack_shape)] if self.stack_shape else piece
        return ShardedTensor(
            key=key,
            data=data,
            dtype=data.dtype,
            local_shape=tuple(data.shape),
            global_shape=(*self.stack_shape, *shape),
            global_offset=(*self.stack_offset, *offset),
            axis_fragmentations=None,
            replica_id=replica_id,
        )

    def merge(self, pieces: list[Tensor]) -> Tensor:
        if not any(self.ranges):
            return pieces[0].detach()  # It is the empty shard itself, and was never stacked.
        unstacked = [piece.detach()[(0,) * len(self.stack_shape)] for piece in pieces]
        return torch.cat(unstacked, self.dim) if len(pieces) > 1 else unstacked[0]


def describe_uneven(
    even: ShardedTensor, ranges: tuple[range, ...], total: int, dim: int
) -> ShardedTensor | ShardedTensorFactory:
    """Corrects the `ShardedTensor` that stock made as if all shards were this one's size."""
    stacked = even.prepend_axis_num
    place = Placement(dim, ranges, total, even.global_shape[:stacked], even.global_offset[:stacked])
    if stacked or len(ranges) > 1 or not ranges[0]:
        # A factory keeps the parameter itself as its data, which is how optimizers find it.
        return ShardedTensorFactory(even.key, even.data, place, place.merge, even.replica_id)
    uneven = place.describe(even.key, even.data, ranges[0].start, total, even.replica_id)
    return replace(uneven, allow_shape_mismatch=even.allow_shape_mismatch)


def is_placed_by_us(described: object) -> bool:
    return isinstance(getattr(described, "build_fn", None), Placement)
