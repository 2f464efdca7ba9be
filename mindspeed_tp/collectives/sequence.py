"""How the sequence in flight is split under sequence parallelism.

A rank cannot tell the whole length from its own rows: on 4 ranks, 9 and 10 both give rank 0 three.
So the model puts the split on record for the span of its forward pass.
"""

from __future__ import annotations

from contextlib import AbstractContextManager

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from mindspeed_tp.collectives import forward_context
from mindspeed_tp.collectives.forward_context import SEEN_IN_THIS_PROCESS
from mindspeed_tp.collectives.sizes import exchange_sizes
from mindspeed_tp.layout import Split


def sequence_length(length: int) -> AbstractContextManager[None]:
    """Tell the sequence-parallel layers called in this block the whole sequence's length.

    `GPTModel` does so by itself. Layers called directly exchange their sizes without it.
    """
    if length < 1:
        raise ValueError(f"A sequence needs at least one token, but its length is {length}.")
    return forward_context.changed(sequence=None, given_length=length)


def recorded(split: Split | None) -> AbstractContextManager[None]:
    return forward_context.changed(sequence=split, given_length=None)


def recorded_split(group: ProcessGroup) -> Split | None:
    state = forward_context.current()
    return split_of_length(state.given_length, group) if state.given_length else state.sequence


def split_of_length(length: int, group: ProcessGroup) -> Split:
    return _noted(Split.of_sequence(length, group.size()), group)


def split_of_whole(length: int, group: ProcessGroup) -> Split:
    """The split that a sequence of `length` rows is to be scattered by."""
    split = recorded_split(group)
    return split if split and split.total == length else split_of_length(length, group)


def split_of_local(local: Tensor, group: ProcessGroup) -> Split:
    """The split that `local` holds this rank's rows of."""
    split = recorded_split(group)
    if split is None:
        return exchanged_split(local, group)
    # An exchange could hang here: a rank that has just as many rows would not come to it.
    if len(local) != split.sizes[group.rank()]:
        raise ValueError(
            f"A sequence of {split.total} tokens is split as {split.sizes}, but rank "
            f"{group.rank()} has {len(local)} rows. Cut the input with "
            "scatter_to_sequence_parallel_region, and call the layer within "
            "mindspeed_tp.collectives.sequence_length, with the length of those rows."
        )
    return split


def uneven_split_of_local(local: Tensor, group: ProcessGroup) -> Split | None:
    """For stock's code: None, at no cost, unless there is reason to think the rows uneven."""
    state = forward_context.current()
    if record := recorded_split(group):
        may_differ = not record.even
    elif state.cuts is not None and not state.cuts:  # They come from outside the model's pass.
        may_differ = has_carried_uneven_rows(group)
    else:
        may_differ = group in state.seen.uneven_rows
    if not may_differ:
        return None
    split = split_of_local(local, group)
    return None if split.even else split


def has_carried_uneven_rows(group: ProcessGroup) -> bool:
    """Until it has, stock's layers take rows of an unknown origin to be even, as stock does."""
    is_seen = group in SEEN_IN_THIS_PROCESS.uneven_rows
    return is_seen and not torch.cuda.is_current_stream_capturing()


def exchanged_split(local: Tensor, group: ProcessGroup) -> Split:
    split = _noted(exchange_sizes(local, 0, group), group)
    forward_context.current().seen.rows_brought[group] = split
    return split


def split_to_return(length: int, group: ProcessGroup) -> Split:
    """As `split_of_whole`, but rows that were just gathered with no record go back as they came."""
    brought = forward_context.current().seen.rows_brought.pop(group, None)
    record = recorded_split(group)
    if brought and brought.total == length and (record is None or record.total != length):
        return brought
    return split_of_whole(length, group)


def _noted(split: Split, group: ProcessGroup) -> Split:
    state = forward_context.current()
    if state.cuts is not None:
        state.cuts.add((group, split))
    if not split.even:
        state.seen.uneven_rows.add(group)
        SEEN_IN_THIS_PROCESS.uneven_rows.add(group)
    return split
