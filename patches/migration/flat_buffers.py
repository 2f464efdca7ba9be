"""Reorders and reshards the distributed optimizer's flat buffers."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.dist_checkpointing.mapping import LocalNonpersistentObject, ShardedTensor
from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer
from torch import Tensor
from torch.nn import Parameter

from mindspeed_tp.checkpoint.flat_buffers import PARAMETER_ALIGNMENT
from mindspeed_tp.errors import UnsupportedError
from mindspeed_tp.layout.alternatives import round_up
from mindspeed_tp_patches.migration.names import Reshard
from mindspeed_tp_patches.migration.optimizers import StoredOrder, mismatch
from mindspeed_tp_patches.migration.vocabulary import Vocabulary


def moved_buffers(optimizer: DistributedOptimizer, order: StoredOrder, state_dict: Any) -> Any:
    group, state, errors = optimizer.data_parallel_group_gloo, state_dict, list[Any]([None])
    if group.rank() == 0:  # Only it has the state, and the others must not wait for it in vain.
        try:
            state = dict(state_dict)
            for index, buffer in enumerate(optimizer.buffers):
                (dtypes,), (saved,) = optimizer.gbuf_ranges[index], state[index].values()
                state[index] = {dtypes: _moved(saved, buffer, order)}
        except UnsupportedError as error:
            errors = [error]
    dist.broadcast_object_list(errors, group=group, group_src=0)
    if errors[0]:
        raise errors[0]
    return state


def _moved(saved: dict[str, Any], buffer: Any, order: StoredOrder) -> dict[str, Any]:
    """Returns one buffer's master weights and moments in the current order and split."""
    chunk: Any = next(c for c in order.chunks if buffer.params[0] in set(c.parameters()))
    names = sorted(saved.keys() - {"numel_unpadded"})
    # The format `dp_reshardable` gives a list of buckets.
    flats = {n: torch.cat(saved[n]) if isinstance(saved[n], list) else saved[n] for n in names}
    stored, stored_size = order.as_stored(list(buffer.params)), len(flats[names[0]])

    moves = order.split_as_stored()

    def places(more: dict[Parameter, Reshard]) -> tuple[dict[Parameter, slice], int]:
        rows = {each: shards.stored.own_size for each, shards in (moves | more).items()}
        sizes = {p: rows[p] * p.shape[1:].numel() if p in rows else p.numel() for p in stored}
        return _places(sizes, chunk.bucket_size)

    for vocabulary in order.vocabularies:
        if not set(stored).isdisjoint(vocabulary.parameters.values()):
            moves.update(_moves_of(vocabulary, lambda own: places(own)[1] == stored_size))
    sources, size = places({})
    if stored_size != size:
        raise mismatch(f"a buffer of {stored_size} values, where {size} are expected")
    targets, _ = _places({each: each.numel() for each in buffer.params}, chunk.bucket_size)
    moved: dict[str, Any] = {"numel_unpadded": buffer.numel_unpadded}
    for name, flat in flats.items():
        moved[name] = torch.zeros(buffer.numel_unpadded, device="cpu")
        for parameter, source in sources.items():
            values: Tensor = flat[source]
            if shards := moves.get(parameter):
                values = shards.move(values.view(shards.stored.own_size, -1)).flatten()
            moved[name][targets[parameter]] = values
    return moved


def _moves_of(
    vocabulary: Vocabulary, fits: Callable[[dict[Parameter, Reshard]], bool]
) -> dict[Parameter, Reshard]:
    """Returns the moves from the one version 1 split that explains all ranks' buffer sizes."""
    splits = vocabulary.old_splits
    found = vocabulary.fitting_all_ranks(splits, lambda split: fits(vocabulary.shards(split)))
    if len(found) != 1:
        sizes = " and ".join(str(each.sizes) for each in splits)
        raise mismatch(f"buffers that fit {len(found)} of the vocabulary's older splits, {sizes}")
    return vocabulary.shards(found[0])


def _places(
    sizes: dict[Parameter, int], bucket_size: int | None
) -> tuple[dict[Parameter, slice], int]:
    """Returns each parameter's slice in Megatron's buckets, laid end to end, and the total size."""
    places, earlier_buckets, filled = {}, 0, 0
    for parameter, size in reversed(sizes.items()):
        filled = round_up(filled, PARAMETER_ALIGNMENT)
        alone = getattr(parameter, "shared_embedding", False)  # It gets a bucket of its own.
        if alone:
            earlier_buckets, filled = earlier_buckets + filled, 0
        places[parameter] = slice(earlier_buckets + filled, earlier_buckets + filled + size)
        filled += size
        if alone or (bucket_size is not None and filled >= bucket_size):
            earlier_buckets, filled = earlier_buckets + filled, 0
    return places, earlier_buckets + filled


def whole_buckets(
    optimizer: DistributedOptimizer, prefix: str, stored: Mapping[str, Any]
) -> object:
    """Returns entries that load whole buckets on data-parallel rank 0, which then scatters them."""
    if optimizer.data_parallel_group.rank() > 0:
        return LocalNonpersistentObject(None)
    pattern = re.compile(re.escape(prefix) + r"gbuf_idx_(\d+)\..*\.bucket_idx_(\d+)\.(\w+)")
    matches = sorted(filter(None, map(pattern.fullmatch, stored)), key=lambda key: int(key[2]))
    buffers: dict[int, Any] = {}
    for key in matches:
        found = stored[key[0]]
        bucket = torch.empty(found.size, dtype=found.properties.dtype, device="cpu")
        replica = optimizer.distributed_optimizer_instance_id, 0, 0
        entries = buffers.setdefault(int(key[1]), {"buckets": {}})["buckets"]
        entries.setdefault(key[3], []).append(
            ShardedTensor.from_rank_offsets(key[0], bucket, replica_id=replica)
        )
    return buffers
