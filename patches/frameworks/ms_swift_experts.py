"""Has mcore-bridge load and export experts that do not divide the expert-parallel size.

It converts one expert-parallel rank's experts at a time. It takes their count to be
`experts // ep_size`, and the first of them to be `ep_rank * count`.
"""

from __future__ import annotations

import copy
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from typing import Any

from mindspeed_tp.layout import Split
from mindspeed_tp_patches.engine import Call, patch
from mindspeed_tp_patches.frameworks.experts import counts_of
from mindspeed_tp_patches.frameworks.ms_swift import BRIDGE
from mindspeed_tp_patches.shards.expert_counts import NUMBERING


@dataclass(frozen=True)
class _RankAt:
    """Stands for an `ep_rank` whose product with the count is `first`."""

    first: int
    later_ranks: int = 0

    def __add__(self, ranks: int) -> _RankAt:
        return _RankAt(self.first, self.later_ranks + ranks)

    def __mul__(self, count: int) -> int:
        return self.first + self.later_ranks * count


@patch(f"{BRIDGE}._set_moe_state", reason=NUMBERING)
def convert_experts(call: Call, bridge: Any) -> object:
    if (counts := counts_of(bridge.config)) is None:
        return call()
    bridge._set_mlp_state = partial(_convert_mlp, copy.copy(bridge), counts)
    try:
        return call()
    finally:
        del bridge._set_mlp_state


def _convert_mlp(
    bridge: Any, counts: Split, *args: Any, ep_rank: int | None = None, **options: Any
) -> object:
    """`ep_rank` is None for the shared experts."""
    if ep_rank is None:
        return bridge._set_mlp_state(*args, **options)
    bridge.ep_size = Fraction(counts.total, counts.sizes[ep_rank])
    return bridge._set_mlp_state(*args, ep_rank=_RankAt(counts.starts[ep_rank]), **options)
