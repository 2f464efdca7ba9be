"""Learning the other ranks' sizes, where nothing on record tells them."""

from __future__ import annotations

from weakref import WeakSet

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from mindspeed_tp.layout import Split


class UnevenGroups(WeakSet[ProcessGroup]):
    """The groups that have carried uneven shards. Only gathers on those need ask for sizes."""

    def note(self, split: Split, group: ProcessGroup) -> Split:
        if not split.even:
            self.add(group)
        return split


uneven_sequences = UnevenGroups()
uneven_features = UnevenGroups()


def sizes_on_device(local: Tensor, dim: int, group: ProcessGroup) -> Tensor:
    """Every rank's `local.size(dim)`, without waiting for the device."""
    sizes = torch.zeros(group.size(), dtype=torch.int32, device=local.device)
    sizes[group.rank()].fill_(local.size(dim))
    dist.all_reduce(sizes, group=group)
    return sizes


def exchange_sizes(local: Tensor, dim: int, group: ProcessGroup) -> Split:
    """Every rank's `local.size(dim)`, at the price of one collective and one host sync."""
    return Split(tuple(sizes_on_device(local, dim, group).tolist()))
