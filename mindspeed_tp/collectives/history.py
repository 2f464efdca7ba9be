"""Records whether each process group has carried uneven tensors.

A job that stock can run must not pay for an exchange of sizes. So stock's layers exchange them
only on a group that has already carried something uneven.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from torch.distributed import ProcessGroup

from mindspeed_tp.collectives import forward_context
from mindspeed_tp.layout import Split
from mindspeed_tp.layout.split_registry import SplitRegistry


@dataclass
class History:
    """What one group has carried, either in the whole process or in one forward pass."""

    has_uneven_rows: bool = False
    has_uneven_features: bool = False
    #: The split that a column layer has just learned by an exchange. The next row layer uses it.
    last_exchanged: Split | None = None
    #: Kept only for a pass: every split of a sequence that the pass has used.
    sequence_splits: set[Split] = field(default_factory=set)
    #: Kept only for the process: the split of each layer that was built on the group.
    registry: SplitRegistry = field(default_factory=SplitRegistry)


histories: WeakKeyDictionary[ProcessGroup, History] = WeakKeyDictionary()


def in_process(group: ProcessGroup) -> History:
    """Returns the group's history over all passes, for tensors that may come from any of them."""
    return histories.get(group) or histories.setdefault(group, History())


def in_pass(group: ProcessGroup) -> History:
    """Returns the history of the running model's pass, or that of the process outside any model."""
    of_pass = forward_context.current().histories
    if of_pass is None:
        return in_process(group)
    return of_pass.get(group) or of_pass.setdefault(group, History())


def registry_of(group: ProcessGroup) -> SplitRegistry:
    return in_process(group).registry


def record_features(split: Split, group: ProcessGroup) -> Split:
    if not split.even:
        in_pass(group).has_uneven_features = in_process(group).has_uneven_features = True
    return split


def record_rows(split: Split, group: ProcessGroup) -> Split:
    if forward_context.current().model is not None:
        in_pass(group).sequence_splits.add(split)
    if not split.even:
        in_pass(group).has_uneven_rows = in_process(group).has_uneven_rows = True
    return split
