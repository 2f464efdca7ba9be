"""Learning the other ranks' sizes: from the layers that were built, or by an exchange."""

from __future__ import annotations

from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from mindspeed_tp.collectives import forward_context
from mindspeed_tp.layout import Split
from mindspeed_tp.layout.cuts import Cuts

#: By tensor-parallel group.
recorded_cuts: WeakKeyDictionary[ProcessGroup, Cuts] = WeakKeyDictionary()


def cuts_of(group: ProcessGroup) -> Cuts:
    """The cuts of all layers that were built on `group`."""
    if group not in recorded_cuts:
        recorded_cuts[group] = Cuts()
    return recorded_cuts[group]


def note_features(split: Split, group: ProcessGroup) -> Split:
    """A gather of features asks for sizes only in a group that has carried uneven ones."""
    if not split.even:
        forward_context.current().seen.uneven_features.add(group)
        forward_context.SEEN_IN_THIS_PROCESS.uneven_features.add(group)
    return split


def sizes_on_device(local: Tensor, dim: int, group: ProcessGroup) -> Tensor:
    """Every rank's `local.size(dim)`, without waiting for the device."""
    sizes = torch.zeros(group.size(), dtype=torch.int32, device=local.device)
    sizes[group.rank()].fill_(local.size(dim))
    dist.all_reduce(sizes, group=group)
    return sizes


def exchange_sizes(local: Tensor, dim: int, group: ProcessGroup) -> Split:
    """Every rank's `local.size(dim)`, at the price of one collective and one host sync."""
    return Split(tuple(sizes_on_device(local, dim, group).tolist()))


def sum_on_device(own: Tensor | int, like: Tensor, group: ProcessGroup) -> Tensor:
    """Of all ranks' counts, as a float32 scalar on the device of `like`."""
    total = like.new_zeros(1, dtype=torch.float32) + own
    dist.all_reduce(total, group=group)
    return total[0]
