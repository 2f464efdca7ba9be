"""Tells Megatron's distributed checkpoints where an uneven shard lies in the whole tensor.

To save, Megatron asks each layer for `ShardedTensor`s, whose offsets assume equal shards.
`placed_by` corrects them from the `ShardSpec`, so the files hold the tensors of the TP=1 model.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import torch
from megatron.core.dist_checkpointing.mapping import (
    LocalNonpersistentObject,
    ReplicaId,
    ShardedTensor,
    ShardedTensorFactory,
)
from torch import Tensor

from mindspeed_tp.layers.shard_spec import ShardSpec

#: An entry of a sharded state dict.
Entry: TypeAlias = ShardedTensor | ShardedTensorFactory
#: Within `placed_afterwards`: the spec of each entry that is still to be placed, by its data's id.
_waiting: ContextVar[dict[int, ShardSpec] | None] = ContextVar("waiting", default=None)


@dataclass(frozen=True)
class ShardPieces:
    """The `build_fn` of a `ShardedTensorFactory`: one `ShardedTensor` for each range of a shard.

    Megatron also calls it on the optimizer's states, which have the parameter's shape.
    """

    spec: ShardSpec
    #: Megatron stores all layers, and all experts, as one tensor with more leading dimensions.
    stack_shape: tuple[int, ...]
    stack_offset: tuple[int, ...]
    #: If given, each section of the spec is a tensor of its own, whose key ends in its suffix.
    suffixes: tuple[str, ...] = ()

    def __call__(
        self, key: str, shard: Tensor, replica_id: ReplicaId, flattened_range: slice | None
    ) -> list[Any]:
        spec = self.spec
        if flattened_range is not None:
            raise ValueError(f"{key} has uneven shards. Save the optimizer as fully_reshardable.")
        if not spec.own_size:  # A rank may hold no row of a small vocabulary.
            return [LocalNonpersistentObject(shard)]
        pieces = shard.detach().split([len(rows) for rows in spec.own], spec.dim)
        described, section_start = [], 0
        for index, (rows, piece) in enumerate(zip(spec.own, pieces, strict=True)):
            suffix, size, start = "", spec.split.total, rows.start
            if self.suffixes:
                suffix, size = self.suffixes[index], list(spec.sections.values())[index]
                start, section_start = rows.start - section_start, section_start + size
            if rows:  # A rank may hold no row of a section.
                described.append(self.describe(key + suffix, piece, start, size, replica_id))
        return described

    def describe(
        self, key: str, piece: Tensor, start: int, size: int, replica_id: ReplicaId
    ) -> ShardedTensor:
        """Describes `piece` as starting at `start` in a tensor whose split dimension has `size`."""
        shape, offset = list(piece.shape), [0] * piece.dim()
        shape[self.spec.dim], offset[self.spec.dim] = size, start
        # Add real axes of size one: Megatron 0.16 fails on `prepend_axis_num` with uneven shards.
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
        """Joins the loaded pieces into the shard. It is the factory's `merge_fn`."""
        if not self.spec.own_size:
            return pieces[0].detach()  # It is the empty shard itself, and was never stacked.
        unstacked = [piece.detach()[(0,) * len(self.stack_shape)] for piece in pieces]
        return torch.cat(unstacked, self.spec.dim) if len(pieces) > 1 else unstacked[0]


def placed_by(spec: ShardSpec, entry: Entry) -> Entry:
    """Returns `entry` with the offsets of `spec`, in place of those for equal shards."""
    if (waiting := _waiting.get()) is not None:
        waiting[id(entry.data)] = spec
        return entry
    if pieces := pieces_of(entry):
        return replace(entry, build_fn=replace(pieces, spec=spec))
    stacked = entry.prepend_axis_num
    pieces = ShardPieces(spec, entry.global_shape[:stacked], entry.global_offset[:stacked])
    if stacked or len(spec.own) > 1 or not spec.own_size:
        # A factory keeps the parameter itself as its data, which is how optimizers find it.
        return ShardedTensorFactory(entry.key, entry.data, pieces, pieces.merge, entry.replica_id)
    start, size = spec.own[0].start, spec.split.total
    placed = pieces.describe(entry.key, entry.data, start, size, entry.replica_id)
    return replace(placed, allow_shape_mismatch=entry.allow_shape_mismatch)


def placed_afterwards(describe: Callable[..., dict], *args: Any, **kwargs: Any) -> dict[str, Any]:
    """Runs a `sharded_state_dict` that edits its parts' entries, and knows only stock's kind."""
    specs: dict[int, ShardSpec] = {}
    token = _waiting.set(specs)
    try:
        entries = describe(*args, **kwargs)
    finally:
        _waiting.reset(token)
    for name, entry in entries.items():
        if spec := specs.get(id(getattr(entry, "data", None))):
            entries[name] = placed_by(spec, entry)
    return entries


def with_section_keys(entry: Entry, pieces: ShardPieces, suffixes: Sequence[str]) -> Entry:
    """Returns `entry` with each section stored under a key of its own."""
    if len(suffixes) != len(pieces.spec.sections):
        raise ValueError(
            f"{entry.key} is to be stored as {len(suffixes)} sections, but its ShardSpec has "
            f"{list(pieces.spec.sections)}. Give the spec one section for each key."
        )
    return replace(entry, build_fn=replace(pieces, suffixes=tuple(suffixes)))


def pieces_of(entry: object) -> ShardPieces | None:
    """Returns the `build_fn` of an entry, if `placed_by` has made that a factory."""
    build = getattr(entry, "build_fn", None)
    return build if isinstance(build, ShardPieces) else None
