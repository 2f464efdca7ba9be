"""Parses sizes from the command line, and formats tables."""

from __future__ import annotations

import argparse
from collections.abc import Iterable, Sequence

from mindspeed_tp.layout.limits import MAX_WIDTH

# Longer numbers are not worth repeating in a message, and Python refuses to read very long ones.
_MAX_DIGITS = 30


def positive(text: str) -> int:
    if len(text) > _MAX_DIGITS:
        raise argparse.ArgumentTypeError(
            f"{len(text)} characters are too many for a size; the limit is {MAX_WIDTH:,}"
        )
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text[:_MAX_DIGITS]!r} is not a whole number from 0 up")
    return 0 if text == "0" else positive(text)


def span(rows: Sequence[int]) -> str:
    """Formats consecutive numbers as `first-last (count)`."""
    if len(rows) < 2:
        return str(rows[0]) if rows else "-"
    return f"{rows[0]}-{rows[-1]} ({len(rows)})"


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [list(header), *([str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  " + "   ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
