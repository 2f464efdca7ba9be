"""Collectives that tell each rank the other ranks' sizes and counts."""

from __future__ import annotations

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from mindspeed_tp.layout import Split


def sizes_on_device(local: Tensor, dim: int, group: ProcessGroup) -> Tensor:
    """Returns every rank's `local.size(dim)` as a `[ranks]` tensor, without a host sync."""
    sizes = torch.zeros(group.size(), dtype=torch.int32, device=local.device)
    sizes[group.rank()].fill_(local.size(dim))
    dist.all_reduce(sizes, group=group)
    return sizes


def exchange_sizes(local: Tensor, dim: int, group: ProcessGroup) -> Split:
    """Returns every rank's `local.size(dim)`. It costs one collective and one host sync."""
    return Split(tuple(sizes_on_device(local, dim, group).tolist()))


def sum_on_device(own: Tensor | int, like: Tensor, group: ProcessGroup) -> Tensor:
    """Sums the count `own` over the ranks, into a float32 scalar on the device of `like`."""
    total = like.new_zeros(1, dtype=torch.float32) + own
    dist.all_reduce(total, group=group)
    return total[0]
