"""Lets all ranks refuse what only some of them have found, with no collective added to the job."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch.distributed import ProcessGroup

from mindspeed_tp.backends import consensus


def combine(
    subject: str, finding: Any, judge: Callable[[list], Any], group: ProcessGroup | None = None
) -> Any:
    """Returns on every rank what `judge` makes of all ranks' findings. Both travel as JSON.

    All ranks of `group`, which is the world by default, must call it.
    """
    group = group or dist.group.WORLD
    if group is None or group.size() == 1 or dist.get_backend(group) == "fake":
        return judge([finding])
    store = dist.distributed_c10d._get_process_group_store(group)
    members = dist.get_process_group_ranks(group)
    return consensus.agree(subject, finding, judge, store, members, dist.get_rank())


def first(findings: list) -> Any:
    """A judge that returns the first rank's finding that is not empty."""
    return next(filter(None, findings), None)


def differ(findings: list) -> bool:
    """A judge that says whether any two ranks have found different values."""
    return len(set(findings)) > 1
