"""Version 1 of the layout, in which releases up to 0.2.0 stored per-rank files.

It differs from the current version only in the vocabulary's split.
"""

from __future__ import annotations

from mindspeed_tp.layout import axes, cost
from mindspeed_tp.layout.model import ModelLayout
from mindspeed_tp.layout.planner import attention_parameters, split_aligned
from mindspeed_tp.layout.split import Split


def vocabulary_splits(current: Split, layout: ModelLayout | None) -> tuple[Split, ...]:
    """Returns the splits that version 1 may have used for a vocabulary now split as `current`.

    A model with a layout had a default split, and one for equally wide logits. A user's own model,
    which has no layout, had the balanced split.
    """
    tokens, ranks = current.total, current.ranks
    if tokens < ranks:
        return ()
    if layout is None:
        return (Split.balanced(tokens, ranks),)
    shape = layout.shape
    of_attention = attention_parameters(shape, layout.attention)
    loads = [
        count + columns * cost.ffn_column_cost(shape)
        for count, columns in zip(of_attention, layout[axes.FFN].sizes, strict=True)
    ]
    return tuple(dict.fromkeys([split_aligned(tokens, loads), Split.of_sequence(tokens, ranks)]))
