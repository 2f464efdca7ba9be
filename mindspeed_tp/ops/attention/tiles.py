"""Splits attention into blocks of queries, each with only the keys that it can see."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from mindspeed_tp.ops.attention.masks import Mask, band_mask

_MIN_QUERIES = 256  # Smaller blocks would leave the kernels idle.


class Block(NamedTuple):
    queries: int
    keys: range
    mask: Mask


def plain_blocks(mask: Mask, spans: tuple[range, ...], keys: int) -> list[Block]:
    """Returns the blocks for a mask without a window. `spans` are the queries' positions."""
    if not mask.causal:
        return [Block(sum(map(len, spans)), range(keys), mask)]
    return [Block(len(span), range(span.stop), Mask(len(span) > 1)) for span in spans]


def window_blocks(
    window: tuple[int, int], spans: tuple[range, ...], key: Tensor
) -> Iterator[Block]:
    """Yields the blocks for a window of (before, after) keys, where a negative sets no limit.

    Work and masks grow with the window times the sequence, not with the sequence squared.
    """
    before, after = (len(key) if reach < 0 else reach for reach in window)
    size = max(before + after, _MIN_QUERIES)
    for span in spans:
        for start in range(span.start, span.stop, size):
            stop = min(start + size, span.stop)
            keys, queries = range(max(start - before, 0), min(stop + after, len(key))), stop - start
            if after == 0 and stop - 1 - before <= keys.start:
                yield Block(queries, keys, Mask(causal=queries > 1))
            else:
                own = start - keys.start
                band = band_mask(queries, len(keys), own - before, own + after, key)
                yield Block(queries, keys, band)
