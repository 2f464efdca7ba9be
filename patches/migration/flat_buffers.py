"""The distributed optimizer's flat buffers, whose parameters may lie in another order or cut."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from itertools import compress
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.dist_checkpointing.mapping import LocalNonpersistentObject, ShardedTensor
from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer
from torch import Tensor
from torch.nn import Parameter

from mindspeed_tp.errors import UnsupportedError
from mindspeed_tp.layout.alternatives import round_up
from mindspeed_tp_patches.engine import Call, patch
from mindspeed_tp_patches.migration.names import Shards
from mindspeed_tp_patches.migration.optimizers import (
    BY_NAME,
    MARK,
    VERDICT,
    Order,
    may_be_version_1,
    misfit,
    order_of,
)
from mindspeed_tp_patches.migration.vocabulary import Vocabulary

_PARAMETER_ALIGNMENT = 64
_FORMATS_BY_NAME = ("fully_reshardable", "fully_sharded_model_space")


@patch(
    "megatron.core.optimizer.distrib_optimizer"
    ":DistributedOptimizer.load_parameter_state_from_dp_zero",
    reason="Its buffers may be in the former order or cut. It fails on an empty bucket.",
)
def load_whole_buffers(call: Call, optimizer: DistributedOptimizer, state_dict: Any) -> None:
    if (order := order_of(optimizer)) and order.differs:
        state_dict = _moved_buffers(optimizer, order, state_dict)
    with _without_empty_buckets(optimizer):
        call(state_dict=state_dict)


@contextmanager
def _without_empty_buckets(optimizer: DistributedOptimizer) -> Iterator[None]:
    """A bucket is empty if it holds only a shard of the vocabulary that has no rows."""
    with ExitStack() as stack:
        for buffer, ranges in zip(optimizer.buffers, optimizer.gbuf_ranges, strict=True):
            has_values = [bucket.grad_data.numel() > 0 for bucket in buffer.buckets]
            stack.callback(setattr, buffer, "buckets", buffer.buckets)
            stack.callback(ranges.update, dict(ranges))
            buffer.buckets = list(compress(buffer.buckets, has_values))
            ranges.update({key: list(compress(ranges[key], has_values)) for key in ranges})
        yield


def _moved_buffers(optimizer: DistributedOptimizer, order: Order, state_dict: Any) -> Any:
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


def _moved(saved: dict[str, Any], buffer: Any, order: Order) -> dict[str, Any]:
    """One buffer's master weights and moments."""
    chunk: Any = next(c for c in order.chunks if buffer.params[0] in set(c.parameters()))
    names = sorted(saved.keys() - {"numel_unpadded"})
    # A list has the buckets of `dp_reshardable`.
    flats = {n: torch.cat(saved[n]) if isinstance(saved[n], list) else saved[n] for n in names}
    stored, stored_size = order.as_stored(list(buffer.params)), len(flats[names[0]])

    moves = order.split_as_stored()

    def places(more: dict[Parameter, Shards]) -> tuple[dict[Parameter, slice], int]:
        rows = {each: shards.own_rows for each, shards in (moves | more).items()}
        sizes = {p: rows[p] * p.shape[1:].numel() if p in rows else p.numel() for p in stored}
        return _places(sizes, chunk.bucket_size)

    for vocabulary in order.vocabularies if order.may_be_version_1 else ():
        if not set(stored).isdisjoint(vocabulary.parameters.values()):
            moves.update(_moves_of(vocabulary, lambda own: places(own)[1] == stored_size))
    sources, size = places({})
    if stored_size != size:
        raise misfit(f"a buffer of {stored_size} values, where {size} are due")
    targets, _ = _places({each: each.numel() for each in buffer.params}, chunk.bucket_size)
    moved: dict[str, Any] = {"numel_unpadded": buffer.numel_unpadded}
    for name, flat in flats.items():
        moved[name] = torch.zeros(buffer.numel_unpadded, device="cpu")
        for parameter, source in sources.items():
            values: Tensor = flat[source]
            if shards := moves.get(parameter):
                values = shards.gather(values.view(shards.own_rows, -1)).flatten()
            moved[name][targets[parameter]] = values
    return moved


def _moves_of(
    vocabulary: Vocabulary, fits: Callable[[dict[Parameter, Shards]], bool]
) -> dict[Parameter, Shards]:
    """For the one cut of version 1 with which the buffers of all ranks have their stored size."""
    found = vocabulary.fitting_all_ranks(vocabulary.former, lambda s: fits(vocabulary.shards(s)))
    if len(found) != 1:
        cuts = " and ".join(str(each.sizes) for each in vocabulary.former)
        raise misfit(f"buffers that fit {len(found)} of the vocabulary's former cuts, {cuts}")
    return vocabulary.shards(found[0])


def _places(
    sizes: dict[Parameter, int], bucket_size: int | None
) -> tuple[dict[Parameter, slice], int]:
    """Where Megatron puts these parameters, with its buckets end to end; and the total size."""
    places, earlier_buckets, filled = {}, 0, 0
    for parameter, size in reversed(sizes.items()):
        filled, alone = round_up(filled, _PARAMETER_ALIGNMENT), _has_own_bucket(parameter)
        if alone:
            earlier_buckets, filled = earlier_buckets + filled, 0
        places[parameter] = slice(earlier_buckets + filled, earlier_buckets + filled + size)
        filled += size
        if alone or (bucket_size is not None and filled >= bucket_size):
            earlier_buckets, filled = earlier_buckets + filled, 0
    return places, earlier_buckets + filled


def _has_own_bucket(parameter: Parameter) -> bool:
    return getattr(parameter, "shared_embedding", False)


def ask_for_verdict(optimizer: DistributedOptimizer, described: dict[str, Any]) -> None:
    """For a description that is made in order to load. Only the checkpoint can tell its order."""
    order, is_by_name = (
        order_of(optimizer),
        described["param_state_sharding_type"] in _FORMATS_BY_NAME,
    )
    if order and (order.histories or order.vocabularies) and not is_by_name:
        described[VERDICT] = LocalNonpersistentObject(optimizer)


def verdict_in(loaded: dict[str, Any]) -> object:
    return (
        BY_NAME
        if loaded.get("param_state_sharding_type") in _FORMATS_BY_NAME
        else loaded.get(VERDICT)
    )


def give_verdicts(
    described: object, stored: Mapping[str, Any], read: Callable[[str], Any], is_ours: bool
) -> None:
    """Answers each `ask_for_verdict` in `described`, whose containers it changes."""
    if isinstance(described, (dict, list)):
        for part in described.values() if isinstance(described, dict) else described:
            give_verdicts(part, stored, read, is_ours)
    if not isinstance(described, dict) or VERDICT not in described:
        return
    optimizer = described[VERDICT].unwrap()
    if not isinstance(optimizer, DistributedOptimizer):  # The state is stored by name.
        return
    if described["optimizer"].unique_key not in stored:
        return
    groups = read(described["optimizer"].unique_key)["param_groups"]
    order, is_marked = optimizer.tp_order, any(MARK in group for group in groups)
    is_former = bool(order.histories and not is_marked) and (
        is_ours or (order.had_former_names and not _is_from_te(stored, read))
    )
    described[VERDICT] = LocalNonpersistentObject(is_former)
    differs = is_former or may_be_version_1(order, groups)
    if differs and described["param_state_sharding_type"] == "dp_reshardable":
        prefix = described["optimizer"].key.removesuffix("optimizer")
        described["param_state"] = _whole_buckets(optimizer, prefix, stored)


def _is_from_te(stored: Mapping[str, Any], read: Callable[[str], Any]) -> bool:
    """The local layers store None as their extra state."""
    key = next((key for key in stored if ".linear_proj._extra_state/" in key), None)
    return key is not None and read(key) is not None


def _whole_buckets(
    optimizer: DistributedOptimizer, prefix: str, stored: Mapping[str, Any]
) -> object:
    """In place of each rank's slices. The first data-parallel rank then hands those out."""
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
