"""Splits attention into blocks of queries, each with only the keys that it can see."""

from __future__ import annotations

from collections.abc import Iterator

from torch import Tensor

from mindspeed_tp.layout.queries import Spans, Window
from mindspeed_tp.ops.attention.masks import Mask, band_mask

_MIN_QUERIES = 256  # Smaller blocks would leave the kernels idle.


def blocks(mask: Mask, spans: Spans, key: Tensor) -> Iterator[tuple[int, range, Mask]]:
    """Yields each block's number of queries, its keys and its mask. The queries lie at `spans`."""
    if mask.window:
        yield from _in_window(mask.window, spans, key)
    elif mask.causal:
        for span in spans:
            yield len(span), range(span.stop), Mask(causal=len(span) > 1)
    else:
        yield sum(map(len, spans)), range(len(key)), mask


def _in_window(window: Window, spans: Spans, key: Tensor) -> Iterator[tuple[int, range, Mask]]:
    """Yields blocks whose work grows with the window times the sequence, not with its square."""
    before, after = (len(key) if reach < 0 else reach for reach in window)
    size = max(before + after, _MIN_QUERIES)
    for span in spans:
        for start in range(span.start, span.stop, size):
            stop = min(start + size, span.stop)
            keys, queries = range(max(start - before, 0), min(stop + after, len(key))), stop - start
            if after == 0 and stop - 1 - before <= keys.start:
                yield queries, keys, Mask(causal=queries > 1)
            else:
                own = start - keys.start
                yield queries, keys, band_mask(queries, len(keys), own - before, own + after, key)
