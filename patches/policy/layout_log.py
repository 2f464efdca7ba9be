"""The line in which the first rank says which layers a job has, and how they are split."""

from __future__ import annotations

from functools import cache

from mindspeed_tp import environment
from mindspeed_tp.backends import current_backend
from mindspeed_tp.layout import axes
from mindspeed_tp.layout.decision import Unaligned


def log_layout(decision: Unaligned | None) -> None:
    """Prints each layout once, however many chunks or models have it."""
    if environment.is_first_rank():
        backend, layers = current_backend(), _describe(decision) if decision else "stock's layers"
        print_once(f"mindspeed-tp: {backend.device} with {backend.collectives}; {layers}")


@cache
def print_once(line: str) -> None:
    print(line, flush=True)


def _describe(decision: Unaligned) -> str:
    layout, attention = decision.layout, decision.layout.attention
    owned = tuple(len(attention.owned_groups(rank)) for rank in range(layout.ranks))
    heads = f"heads {attention.heads.sizes}, K/V {owned}"
    if attention.splits_heads:
        heads = f"a part of head {tuple(each.start for each in attention.heads_by_rank)}"
    parts = [heads] if decision.uses_unaligned(axes.HEADS) else []
    parts += [f"{each.mixer.names[0]} {each.heads.sizes}" for each in layout.mixers.values()]
    for name, axis in (("FFN", axes.FFN), ("vocabulary", axes.VOCABULARY)):
        if axis in layout.splits and decision.uses_unaligned(axis):
            parts.append(f"{name} {layout[axis].sizes}")
    text = f"unaligned layers, by TP rank: {', '.join(parts)}"
    if axes.EXPERTS in layout.uneven:
        text += f"; by EP rank: experts {layout[axes.EXPERTS].sizes}"
    if settings := decision.stock_settings:
        text += f"; stock's layers for {', '.join(setting.text for setting in settings)}"
    return text
