"""Version 1 of the layout, in which releases up to 0.2.0 stored per-rank files.

It differs from today's only in the vocabulary's cut.
"""

from __future__ import annotations

from mindspeed_tp.layout import cost
from mindspeed_tp.layout.model import ModelLayout
from mindspeed_tp.layout.planner import attention_parameters, split_aligned
from mindspeed_tp.layout.split import Split


def vocabulary_splits(layout: ModelLayout) -> tuple[Split, Split]:
    """The default cut, and the one that was made for equally wide logits."""
    shape, tokens = layout.shape, layout.shape.vocabulary or 0
    of_attention = attention_parameters(shape, layout.attention)
    held = [
        count + columns * cost.ffn_column_cost(shape)
        for count, columns in zip(of_attention, layout.ffn.sizes, strict=True)
    ]
    return split_aligned(tokens, held), Split.of_sequence(tokens, layout.ranks)
