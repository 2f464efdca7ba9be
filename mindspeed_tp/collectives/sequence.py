"""How the sequence is split under sequence parallelism.

A rank cannot tell the whole length from its own rows: on 4 ranks, 9 and 10 both give rank 0 three.
So the split comes from the first of these three sources that has it:

1. A user has given the length to `sequence_length`.
2. The model has recorded the split for its forward pass, with `recorded`.
3. The ranks exchange their sizes, which costs a collective and a host sync.
"""

from __future__ import annotations

from contextlib import AbstractContextManager

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from mindspeed_tp import environment
from mindspeed_tp.backends.libraries import has_te
from mindspeed_tp.collectives import forward_context, history
from mindspeed_tp.collectives.forward_context import ForwardContext
from mindspeed_tp.collectives.sizes import exchange_sizes
from mindspeed_tp.layout import Split


def sequence_length(length: int) -> AbstractContextManager[None]:
    """Tells the sequence-parallel layers that are called in this block the whole sequence's length.

    `GPTModel` does so by itself. Layers called directly exchange their sizes without it.
    """
    if length < 1:
        raise ValueError(f"A sequence needs at least one token, but its length is {length}.")
    return forward_context.changed(sequence=None, given_length=length)


def context_with(split: Split | None) -> ForwardContext:
    """Returns the current forward context with `split` recorded, in place of any earlier one."""
    return forward_context.current()._replace(sequence=split, given_length=None)


def recorded(split: Split | None) -> AbstractContextManager[None]:
    """Records `split` for the layers that are called in this block."""
    return forward_context.within(context_with(split))


def known_split(group: ProcessGroup) -> Split | None:
    """Returns the split that is given or recorded, without any communication."""
    context = forward_context.current()
    if context.given_length:
        return split_of_length(context.given_length, group)
    return context.sequence


def exchanged_split(local: Tensor, group: ProcessGroup) -> Split:
    """Asks all ranks how many rows they have. `local` is this rank's `[rows, ...]`."""
    split = history.record_rows(exchange_sizes(local, 0, group), group)
    history.in_pass(group).last_exchanged = split
    return split


def split_among(length: int, ranks: int) -> Split:
    """Returns each rank's tokens. Beside TE they ignore speeds, since it pads all to the most."""
    if len(speeds := environment.speeds()) == ranks and not has_te():
        return Split.by_speed(length, speeds)
    return Split.of_sequence(length, ranks)


def split_of_length(length: int, group: ProcessGroup) -> Split:
    return history.record_rows(split_among(length, group.size()), group)


def split_of_local(local: Tensor, group: ProcessGroup) -> Split:
    """Returns the split of the sequence of which `local` has this rank's `[rows, ...]`."""
    split = known_split(group)
    if split is None:
        return exchanged_split(local, group)
    # Exchanging sizes here could hang: a rank whose row count happens to match would not join.
    if len(local) != split.sizes[group.rank()]:
        raise ValueError(
            f"A sequence of {split.total} tokens is split as {split.sizes}, but rank "
            f"{group.rank()} has {len(local)} rows. Split the input with "
            "scatter_to_sequence_parallel_region, and call the layer within "
            "mindspeed_tp.collectives.sequence_length, with the length of those rows."
        )
    return split


def uneven_split_of_local(local: Tensor, group: ProcessGroup) -> Split | None:
    """Returns the sequence's split for one of stock's layers, or None if the split is even.

    With no known split, it exchanges sizes only if the group has carried uneven rows.
    """
    if known := known_split(group):
        may_differ = not known.even
    elif forward_context.current().model is None or history.in_pass(group).sequence_splits:
        may_differ = history.in_pass(group).has_uneven_rows
    else:  # This pass has split nothing yet, so the rows come from outside it.
        may_differ = has_carried_uneven_rows(group)
    if not may_differ:
        return None
    split = split_of_local(local, group)
    return None if split.even else split


def has_carried_uneven_rows(group: ProcessGroup) -> bool:
    """Whether rows of unknown origin may be uneven. If not, they are taken to be even."""
    has_carried = history.in_process(group).has_uneven_rows
    return has_carried and not torch.cuda.is_current_stream_capturing()


def split_of_whole(length: int, group: ProcessGroup) -> Split:
    """Returns the split by which to scatter a whole sequence of `length` rows."""
    split = known_split(group)
    return split if split and split.total == length else split_of_length(length, group)


def split_to_return(length: int, group: ProcessGroup) -> Split:
    """Returns the split for a row layer's reduce-scatter, which undoes the all-gather before it."""
    past, known = history.in_pass(group), known_split(group)
    exchanged, past.last_exchanged = past.last_exchanged, None
    if exchanged and exchanged.total == length and (known is None or known.total != length):
        return exchanged
    return split_of_whole(length, group)
