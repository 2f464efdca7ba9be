"""Stock's two ways to run a shape that does not divide: padding, or fewer ranks."""

from __future__ import annotations

from dataclasses import replace
from math import lcm

from mindspeed_tp.layout import work
from mindspeed_tp.layout.mixers import Mixer
from mindspeed_tp.layout.model import ModelShape
from mindspeed_tp.layout.step import Step


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def padded(shape: ModelShape, ranks: int) -> ModelShape:
    """Pads `shape` to the cheapest one that divides, with more KV groups or more heads in each.

    The number of experts stays, since no token would be routed to added ones.
    """
    per_group = shape.heads // shape.groups
    vocabulary = shape.vocabulary and round_up(shape.vocabulary, ranks)
    mixers = tuple(_with_more_groups(each, ranks) for each in shape.mixers)
    widened = replace(shape, ffn=round_up(shape.ffn, ranks), vocabulary=vocabulary, mixers=mixers)
    if experts := shape.experts:
        shared = experts.shared_width and round_up(experts.shared_width, ranks)
        width = round_up(experts.width, experts.ranks)
        widened = replace(widened, experts=experts._replace(width=width, shared_width=shared))
    if shape.latent:  # Each head has its own K and V.
        heads = round_up(shape.heads, ranks)
        return replace(widened, heads=heads, groups=heads)
    candidates = (
        replace(widened, heads=round_up(groups * per_group, lcm(groups, ranks)), groups=groups)
        for groups in range(shape.groups, shape.groups + ranks)
        if groups % ranks == 0 or ranks % groups == 0
    )
    dividing = (each for each in candidates if not replace(each, mtp=False).uneven_sizes(ranks))
    return min(dividing, key=lambda candidate: work.of_stock(candidate, ranks, Step()).total)


def _with_more_groups(mixer: Mixer, ranks: int) -> Mixer:
    groups = round_up(mixer.groups, ranks)
    return mixer._replace(groups=groups, heads=mixer.heads // mixer.groups * groups)


def largest_dividing(shape: ModelShape, ranks: int) -> int:
    """Returns the largest TP size up to `ranks` that stock runs, with a padded vocabulary."""

    def divides(size: int) -> bool:
        experts = shape.experts and shape.experts._replace(ranks=min(size, shape.experts.ranks))
        return not replace(shape, vocabulary=None, experts=experts).uneven_sizes(size)

    return next(filter(divides, range(ranks, 0, -1)))
