"""Combines a value from every rank through the group's key-value store, with no collective."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch.distributed import ProcessGroup

from mindspeed_tp.backends import consensus
from mindspeed_tp.collectives.transfers import unwrapped


def combine(
    subject: str, value: Any, reduce: Callable[[list], Any], group: ProcessGroup | None = None
) -> Any:
    """Returns `reduce(the list of all ranks' values)` on every rank. Both must be valid JSON.

    All ranks of `group`, which is the world by default, must call it.
    """
    group = group or dist.group.WORLD
    if group is None or group.size() == 1 or dist.get_backend(group) == "fake":
        return reduce([value])
    store = store_of(group)
    members = dist.get_process_group_ranks(group)
    return consensus.agree(subject, value, reduce, store, members, dist.get_rank())


def first(values: list) -> Any:
    """Returns the first value that is not empty, or None."""
    return next(filter(None, values), None)


def differ(values: list) -> bool:
    return len(set(values)) > 1


def store_of(group: dist.ProcessGroup) -> dist.Store:
    return dist.distributed_c10d._get_process_group_store(unwrapped(group))
