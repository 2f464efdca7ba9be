"""Version 1 of the layout, in which releases up to 0.2.0 stored per-rank files.

It differs from today's only in the vocabulary's cut.
"""

from __future__ import annotations

from mindspeed_tp.layout import axes, cost
from mindspeed_tp.layout.model import ModelLayout
from mindspeed_tp.layout.planner import attention_parameters, split_aligned
from mindspeed_tp.layout.split import Split


def vocabulary_splits(today: Split, layout: ModelLayout | None) -> tuple[Split, ...]:
    """The cuts that version 1 could have made of a vocabulary that is now cut as `today`.

    A model with a layout had a default cut, and one for equally wide logits. A user's own model,
    which has no layout, had the cut of a layer that is built directly.
    """
    tokens, ranks = today.total, today.ranks
    if tokens < ranks:
        return ()
    if layout is None:
        return (Split.balanced(tokens, ranks),)
    shape = layout.shape
    of_attention = attention_parameters(shape, layout.attention)
    held = [
        count + columns * cost.ffn_column_cost(shape)
        for count, columns in zip(of_attention, layout[axes.FFN].sizes, strict=True)
    ]
    return tuple(dict.fromkeys([split_aligned(tokens, held), Split.of_sequence(tokens, ranks)]))
