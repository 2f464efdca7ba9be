"""Chooses the boundaries that make the slowest rank fastest."""

from __future__ import annotations

from functools import cache

from mindspeed_tp.layout import cost
from mindspeed_tp.layout.heads import HeadLayout
from mindspeed_tp.layout.model import ModelLayout, ModelShape, check_heads, require_one_per_rank
from mindspeed_tp.layout.split import Split

#: Per-rank checkpoints depend on the layout: raise this whenever `plan` changes an answer.
LAYOUT_VERSION = 1

_ALIGNMENTS = (128, 64, 32, 16, 8)
_ALIGNMENT_MAY_COST = 0.01


@cache
def plan(shape: ModelShape, ranks: int) -> ModelLayout:
    """The layout of `shape` on `ranks` ranks. It depends on nothing else."""
    check_heads(shape.heads, shape.groups, ranks)
    require_one_per_rank(shape.ffn, "FFN columns", ranks)
    attention = HeadLayout(
        _split_heads(shape, ranks), shape.groups, shape.head_size, shape.output_gate
    )

    # Each block ends in a collective, so each is balanced by itself. Only the remainders are
    # free to move, and they go to the ranks that hold the fewest parameters.
    held = [
        shape.hidden * (qkv + projection)
        for qkv, projection in zip(
            attention.qkv.split.sizes, attention.projection.split.sizes, strict=True
        )
    ]
    ffn = _split_aligned(shape.ffn, held)
    if shape.vocabulary is None:
        return ModelLayout(shape, attention, ffn, None)
    require_one_per_rank(shape.vocabulary, "vocabulary rows", ranks)
    held = [n + size * cost.ffn_column_cost(shape) for n, size in zip(held, ffn.sizes, strict=True)]
    return ModelLayout(shape, attention, ffn, _split_aligned(shape.vocabulary, held))


def split_width(width: int, ranks: int) -> Split:
    """For an MLP of another width than the model's own, such as an expert."""
    require_one_per_rank(width, "FFN columns", ranks)
    return _split_aligned(width, [0] * ranks)


def _split_heads(shape: ModelShape, ranks: int) -> Split:
    """The least cost on the slowest rank; then the most even costs; then the fewest cut groups."""
    if shape.groups % ranks == 0:
        return Split.balanced(shape.heads, ranks)
    per_group, head, kv = shape.heads // shape.groups, cost.head_cost(shape), cost.kv_cost(shape)
    # The cost of the first n heads, with the K/V of the groups that end among them.
    prefix = [n * head + n // per_group * kv for n in range(shape.heads + 1)]

    def evenest(limit: int) -> tuple[int, ...] | None:
        # For each count of heads given out: the sum of squared costs, groups cut, and the sizes.
        best: dict[int, tuple[int, int, tuple[int, ...]]] = {0: (0, 0, ())}
        for _ in range(ranks):
            reached: dict[int, tuple[int, int, tuple[int, ...]]] = {}
            for start, (squares, cuts, sizes) in best.items():
                for stop in range(start + 1, shape.heads + 1):
                    if (load := prefix[stop] - prefix[start]) > limit:
                        break
                    entry = squares + load**2, cuts + (stop % per_group > 0), (*sizes, stop - start)
                    reached[stop] = min(entry, reached.get(stop, entry))
            best = reached
        return best[shape.heads][2] if shape.heads in best else None

    loads = {stop - start for start in prefix for stop in prefix}
    limits = sorted(load for load in loads if load * ranks >= prefix[-1])
    return Split(next(filter(None, map(evenest, limits))))


def _split_aligned(total: int, held: list[int]) -> Split:
    """In the largest units that cost under 1% of balance. The last rank takes the odd end."""
    ranks = len(held)
    if total % ranks == 0:
        return Split.balanced(total, ranks)
    lightest_first = sorted(range(ranks), key=held.__getitem__)
    for unit in (*_ALIGNMENTS, 1):
        units, odd_end = divmod(total, unit)
        each, spare = divmod(units, ranks)
        sizes = [each * unit] * ranks
        sizes[-1] += odd_end
        takers = [rank for rank in lightest_first if not (odd_end and rank == ranks - 1)]
        for rank in takers[:spare]:
            sizes[rank] += unit
        if each and total / (max(sizes) * ranks) > 1 - _ALIGNMENT_MAY_COST:
            break
    return Split(tuple(sizes))
