"""Where a CPU rank's step goes, by torch's profiler."""

from __future__ import annotations

import re
import time
from collections import Counter
from collections.abc import Callable
from typing import Any
from unittest.mock import patch

import torch.distributed as dist
from torch.profiler import ProfilerActivity, profile, record_function

WAITING, PYTHON = "waiting for other ranks", "Python between kernels"
# An operator's own time goes to the first that matches.
_KINDS = {
    WAITING: WAITING,
    "matrix products": r"aten::(addmm_?|mm|bmm)",
    "attention": r"aten::_scaled_dot_product.*",
    "copies and fills": r"aten::(copy_|cat|stack|clone|fill_|zero_|empty.*|index.*)",
    "norms, activations, RoPE and the loss": r"aten::.*",
}


def of_step(step: Callable[[], None], rounds: int) -> dict[str, float]:
    """On a rank: the mean seconds for each kind of work."""
    wait = dist.Work.wait

    def recorded_wait(*arguments: Any) -> Any:
        with record_function(WAITING):
            return wait(*arguments)

    profiler = profile(activities=[ProfilerActivity.CPU])
    with patch.object(dist.Work, "wait", recorded_wait), profiler:
        start = time.perf_counter()
        for _ in range(rounds):
            step()
        total = time.perf_counter() - start
    seconds = Counter[str]()
    for event in profiler.events():
        if kind := _kind_of(event):
            seconds[kind] += event.self_cpu_time_total / 1e6
    seconds[PYTHON] = total - seconds.total()
    return {kind: each / rounds for kind, each in seconds.items()}


def _kind_of(event: Any) -> str | None:
    outermost = event
    while outermost.cpu_parent:
        outermost = outermost.cpu_parent
    if outermost.name.startswith("Optimizer.step"):
        return "Adam"
    return next((kind for kind, names in _KINDS.items() if re.fullmatch(names, event.name)), None)
