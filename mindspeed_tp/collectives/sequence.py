"""How the sequence in flight is split under sequence parallelism.

A rank cannot tell the whole length from its own rows: on 4 ranks, 9 and 10 both give rank 0 three.
So the model puts the length on record for the span of its forward pass.
"""

from __future__ import annotations

from contextlib import AbstractContextManager
from weakref import WeakKeyDictionary

from torch import Tensor
from torch.distributed import ProcessGroup

from mindspeed_tp.collectives.scope import PassVariable
from mindspeed_tp.collectives.sizes import exchange_sizes, uneven_sequences
from mindspeed_tp.layout import Split

recorded_sequence: PassVariable[int | Split] = PassVariable("sequence")

_rows_brought: WeakKeyDictionary[ProcessGroup, Split] = WeakKeyDictionary()


def sequence_length(length: int) -> AbstractContextManager[None]:
    """Tell the sequence-parallel layers called in this block the whole sequence's length.

    `GPTModel` does so by itself. Layers called directly exchange their sizes without it.
    """
    if length < 1:
        raise ValueError(f"A sequence needs at least one token, but its length is {length}.")
    return recorded_sequence.set(length)


def split_of_length(length: int, group: ProcessGroup) -> Split:
    return uneven_sequences.note(Split.of_sequence(length, group.size()), group)


def recorded_split(group: ProcessGroup) -> Split | None:
    record = recorded_sequence.get()
    return split_of_length(record, group) if isinstance(record, int) else record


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


def exchanged_split(local: Tensor, group: ProcessGroup) -> Split:
    split = _rows_brought[group] = uneven_sequences.note(exchange_sizes(local, 0, group), group)
    return split


def length_is_given() -> bool:
    """Whether the record comes from `sequence_length`, and so speaks of the very rows in hand."""
    return isinstance(recorded_sequence.get(), int)


def rows_may_differ(group: ProcessGroup) -> bool:
    record = recorded_split(group)
    return not record.even if record else group in uneven_sequences


def uneven_split_of_local(local: Tensor, group: ProcessGroup) -> Split | None:
    """For stock's code: None, at no cost, unless there is reason to think the rows uneven."""
    if not rows_may_differ(group):
        return None
    split = split_of_local(local, group)
    return None if split.even else split


def split_of_whole(length: int, group: ProcessGroup) -> Split:
    """The split that a sequence of `length` rows is to be scattered by."""
    split = recorded_split(group)
    if split is None or split.total != length:
        split = split_of_length(length, group)
    return split


def split_to_return(length: int, group: ProcessGroup) -> Split:
    """As `split_of_whole`, but rows that were just gathered with no record go back as they came."""
    brought, record = _rows_brought.pop(group, None), recorded_split(group)
    if brought and brought.total == length and (record is None or record.total != length):
        return brought
    return split_of_whole(length, group)
