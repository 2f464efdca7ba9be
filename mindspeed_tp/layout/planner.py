"""Plans a model's layout: the splits that make the slowest rank fastest."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from functools import cache
from itertools import pairwise
from math import gcd
from operator import truediv

from mindspeed_tp.layout import axes, cost, limits
from mindspeed_tp.layout.head_groups import HeadGroupLayout
from mindspeed_tp.layout.heads import HeadLayout
from mindspeed_tp.layout.limits import check_heads, require_one_per_rank
from mindspeed_tp.layout.load_balancing import lowest
from mindspeed_tp.layout.mixers import Mixer, MixerLayout
from mindspeed_tp.layout.model import ModelLayout, ModelShape
from mindspeed_tp.layout.split import Split

#: Per-rank checkpoints depend on the layout: raise this whenever `plan` changes an answer.
LAYOUT_VERSION = 2

_ALIGNMENTS = (128, 64, 32, 16, 8)
_ALIGNMENT_MAY_COST = 0.01


@cache
def plan(shape: ModelShape, ranks: int, unit: int = 1, block: int = 1) -> ModelLayout:
    """Returns the layout of `shape` on `ranks` ranks. It depends on its arguments alone.

    The shards of the layers' linears are multiples of `block` wherever that can be done, or else
    of `unit` wherever that can be done.
    """
    _require_within_limits(shape, ranks)
    check_heads(shape.heads, shape.groups)
    require_one_per_rank(shape.ffn, "FFN columns", ranks)
    units = max(block, unit), unit
    attention = _attention(shape, ranks, units)

    # Each block ends in a collective, so each is balanced by itself. Only the remainders are
    # free to move, and they go to the ranks that hold the fewest parameters.
    loads, speeds = attention_parameters(shape, attention), shape.speeds_on(ranks)
    splits = {axes.HEADS: attention.heads, axes.FFN: split_aligned(shape.ffn, loads, units, speeds)}
    if shape.vocabulary:
        splits[axes.VOCABULARY] = Split.of_vocabulary(shape.vocabulary, ranks)
    mixers = {each.axis: _mixer(each, shape, ranks, units) for each in shape.mixers}
    splits |= {axis: each.heads for axis, each in mixers.items()}
    splits |= _other_splits(shape, splits, unit, block)
    layout = ModelLayout(shape, attention, splits, mixers)
    layout.attention_widths()  # This raises if some rank would get no feature of a head.
    return layout


def attention_parameters(shape: ModelShape, attention: HeadLayout) -> list[int]:
    """Returns how many of a layer's attention weights each rank holds."""
    sizes = zip(attention.qkv.sizes, attention.projection.sizes, strict=True)
    return [shape.hidden * (qkv + projection) for qkv, projection in sizes]


def _attention(shape: ModelShape, ranks: int, units: Sequence[int]) -> HeadLayout:
    sizes = shape.groups, shape.head_size, shape.output_gate
    if ranks <= shape.heads:
        costs = cost.head_cost(shape), cost.kv_cost(shape)
        steps = [unit // gcd(unit, *shape.widths_per_head) for unit in units]
        speeds = shape.speeds_on(ranks) or (1,) * ranks
        return HeadLayout(_split_heads(shape.heads, shape.groups, costs, speeds, steps), *sizes)
    qkv_rows = split_aligned(shape.qkv_rows, [0] * ranks, units)
    first_ranks = Split.balanced(ranks, shape.heads).starts  # of each head group
    heads = Split(tuple(int(rank in first_ranks) for rank in range(ranks)))
    return HeadGroupLayout(heads, *sizes, qkv_rows=qkv_rows, unit=units[-1])


def _mixer(mixer: Mixer, shape: ModelShape, ranks: int, units: Sequence[int]) -> MixerLayout:
    mixer.check()
    require_one_per_rank(mixer.heads, mixer.names[0], ranks)
    steps = [unit // gcd(unit, mixer.head_size) for unit in units]
    costs, speeds = cost.of_mixer(mixer, shape.hidden), shape.speeds_on(ranks) or (1,) * ranks
    heads = _split_heads(mixer.heads, mixer.groups, costs, speeds, steps)
    return MixerLayout(mixer, heads, units[-1])


def _other_splits(
    shape: ModelShape, main: dict[str, Split], unit: int, block: int
) -> dict[str, Split]:
    """Plans the remaining axes. `main` has the splits of the heads, the FFN and the vocabulary.

    An MLP that is just as wide as the FFN gets the FFN's split, and a projection that is just as
    wide as the vocabulary gets the vocabulary's. Megatron's scatter is given only a tensor, and
    could not choose between two splits of one size.
    """
    ffn, vocabulary, ranks = main[axes.FFN], main.get(axes.VOCABULARY), main[axes.FFN].ranks

    def mlp(width: int, parts: int) -> Split:
        if (width, parts) == (ffn.total, ranks):
            return ffn
        return split_width(width, parts, unit, block, shape.speeds_on(parts))

    def projection(features: int) -> Split:
        require_one_per_rank(features, "features", ranks)
        if vocabulary and features == vocabulary.total:
            return vocabulary
        return Split.balanced(features, ranks)

    splits = {}
    if experts := shape.experts:
        limits.check_experts(experts.number, experts.parallel)
        splits[axes.EXPERTS] = experts.counts
        splits[axes.EXPERT_WIDTH] = mlp(experts.width, experts.ranks)
        if experts.shared_width:
            splits[axes.SHARED_EXPERT_WIDTH] = mlp(experts.shared_width, ranks)
    if latent := shape.latent:
        splits[axes.KV_LATENT] = projection(latent.key_value_down)
        if latent.query_down:
            splits[axes.QUERY_LATENT] = projection(latent.query_down)
    if shape.mtp:
        hidden = shape.hidden
        splits[axes.MTP] = (
            projection(hidden) if unit == 1 else split_width(hidden, ranks, unit, block)
        )
    for axis, size in shape.other_axes:
        require_one_per_rank(size, axis, ranks)
        splits[axis] = Split.balanced(size, ranks)
    return splits


def split_width(
    width: int, ranks: int, unit: int = 1, block: int = 1, speeds: Sequence[int] = ()
) -> Split:
    """Splits an MLP whose width differs from the model's FFN, such as an expert."""
    require_one_per_rank(width, "FFN columns", ranks)
    return split_aligned(width, [0] * ranks, (max(block, unit), unit), speeds)


def _require_within_limits(shape: ModelShape, ranks: int) -> None:
    limits.require_at_most(limits.MAX_RANKS, ranks, "The tensor-parallel size")
    limits.require_at_most(limits.MAX_HEADS, shape.heads, "The number of attention heads")
    widths = {
        "The hidden size": shape.hidden,
        "The head size": shape.head_size,
        "The FFN width": shape.ffn,
        "The vocabulary": shape.vocabulary or 0,
    }
    for name, width in widths.items():
        limits.require_at_most(limits.MAX_WIDTH, width, name)


def _split_heads(
    heads: int, groups: int, costs: tuple[int, int], speeds: Sequence[int], steps: Sequence[int]
) -> Split:
    """Splits heads so that the last rank is done soonest, given the cost of a head and a group.

    Ranks get multiples of the first of `steps` that fits. Ties go to the most even costs, then the
    fewest split groups, then the smallest first ranks.
    """
    ranks, top = len(speeds), max(speeds)
    step = _first_that_fits(steps, heads, ranks)
    if min(speeds) == top and groups % ranks == 0 and heads // ranks % step == 0:
        return Split.balanced(heads, ranks)
    per_group, (head, kv) = heads // groups, costs
    # The cost of the first n heads, with the K/V of the groups that end among them.
    prefix = [n * head + n // per_group * kv for n in range(0, heads + 1, step)]
    last, least = len(prefix) - 1, max(b - a for a, b in pairwise(prefix))

    def capacities(time: int) -> list[int]:
        """Each rank takes one step, however slow it is."""
        return [max(time * speed // top, least) for speed in speeds]

    time = lowest(lambda each: _greedy_boundaries(prefix, capacities(each))[-1] == last, prefix[-1])
    # No rank can start later than if those before it take all that they can in that time.
    most = capacities(time)
    latest = _greedy_boundaries(prefix, most)

    # From the last rank back. For each step that a rank may start at, the best split from there
    # on: its sum of squared costs, the KV groups that it splits, and its sizes.
    best: dict[int, tuple[int, int, tuple[int, ...]]] = {last: (0, 0, ())}
    for rank in reversed(range(ranks)):
        choices: dict[int, tuple[int, int, int]] = {}
        for stop, (squares, broken, _) in best.items():
            earliest = max(rank, bisect_left(prefix, prefix[stop] - most[rank]))
            for start in range(earliest, min(stop - 1, latest[rank]) + 1):
                load = prefix[stop] - prefix[start]
                square = load**2 * top // speeds[rank]
                choice = squares + square, broken + (stop * step % per_group > 0), stop
                if start not in choices or choice < choices[start]:
                    choices[start] = choice
        best = {
            start: (squares, broken, (stop - start, *best[stop][2]))
            for start, (squares, broken, stop) in choices.items()
        }
    return Split(best[0][2]).scaled(step)


def _greedy_boundaries(prefix: list[int], capacities: list[int]) -> list[int]:
    """Returns the boundaries if each rank in turn takes as many heads as its capacity allows."""
    boundaries = [0]
    for capacity in capacities:
        boundaries.append(bisect_right(prefix, prefix[boundaries[-1]] + capacity) - 1)
    return boundaries


def _first_that_fits(units: Sequence[int], total: int, ranks: int) -> int:
    """Returns the first of `units` that divides `total` and leaves no rank empty, or else 1."""
    return next((unit for unit in units if total % unit == 0 and total >= unit * ranks), 1)


def split_aligned(
    total: int, loads: list[int], least_units: Sequence[int] = (), speeds: Sequence[int] = ()
) -> Split:
    """Splits `total` in the largest aligned units that widen the widest shard by under 1%.

    They are multiples of the first of `least_units` that fits, whatever that costs.
    Spare units go to the ranks with the smallest `loads`, and the remainder to the last rank.
    """
    ranks = len(loads)
    least_unit = _first_that_fits(least_units, total, ranks)
    alignments = (*(n for n in _ALIGNMENTS if n % least_unit == 0), least_unit)
    if speeds:
        return _split_by_speed(total, speeds, alignments)
    if total % (least_unit * ranks) == 0:
        return Split.balanced(total, ranks)
    lightest_first = sorted(range(ranks), key=loads.__getitem__)
    for unit in alignments:
        units, remainder = divmod(total, unit)
        each, spare = divmod(units, ranks)
        sizes = [each * unit] * ranks
        sizes[-1] += remainder
        takers = [rank for rank in lightest_first if not (remainder and rank == ranks - 1)]
        for rank in takers[:spare]:
            sizes[rank] += unit
        if each and total / (max(sizes) * ranks) > 1 - _ALIGNMENT_MAY_COST:
            break
    return Split(tuple(sizes))


def _split_by_speed(total: int, speeds: Sequence[int], alignments: Sequence[int]) -> Split:
    """Splits in the first of `alignments` that delays the last rank to finish by under 1%."""
    for unit in alignments:
        *others, last = Split.by_speed(total // unit, speeds).scaled(unit).sizes
        sizes = (*others, last + total % unit)
        time = max(map(truediv, sizes, speeds))
        if all(sizes) and total / (time * sum(speeds)) > 1 - _ALIGNMENT_MAY_COST:
            break
    return Split(sizes)
