"""What stock Megatron users do with a shape that does not divide."""

from __future__ import annotations

from dataclasses import replace
from math import lcm

from mindspeed_tp.layout.cost import even_work
from mindspeed_tp.layout.model import ModelShape


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def padded(shape: ModelShape, ranks: int) -> ModelShape:
    """The cheapest shape that divides and holds `shape`: more groups, or more heads in each."""
    per_group = shape.heads // shape.groups
    vocabulary = shape.vocabulary and round_up(shape.vocabulary, ranks)
    widened = replace(shape, ffn=round_up(shape.ffn, ranks), vocabulary=vocabulary)
    candidates = (
        replace(widened, heads=round_up(groups * per_group, lcm(groups, ranks)), groups=groups)
        for groups in range(shape.groups, shape.groups + ranks)
        if groups % ranks == 0 or ranks % groups == 0
    )
    dividing = (candidate for candidate in candidates if not candidate.uneven_sizes(ranks))
    return min(dividing, key=lambda candidate: even_work(candidate, ranks, layers=1).total)


def largest_dividing(shape: ModelShape, ranks: int) -> int:
    """The largest TP size up to `ranks` that stock takes. It pads the vocabulary by itself."""
    layers_only = replace(shape, vocabulary=None)
    return next(size for size in range(ranks, 0, -1) if not layers_only.uneven_sizes(size))
