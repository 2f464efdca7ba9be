"""Times contenders in turn, so that a busy machine slows them all alike."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Mapping

import torch
import torch.distributed as dist


def timed(function: Callable[[], object]) -> float:
    """On a rank: the seconds from a common start until this rank's device is idle."""
    dist.barrier()
    torch.cuda.synchronize()
    start = time.perf_counter()
    function()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def alternate(contenders: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, list[float]]:
    names = list(contenders)
    samples: dict[str, list[float]] = {name: [] for name in names}
    for number in range(rounds):
        first = number % len(names)
        for name in names[first:] + names[:first]:
            samples[name].append(contenders[name]())
    return samples


def summary(samples: list[float]) -> dict[str, float]:
    low, median, high = statistics.quantiles(samples, method="inclusive")
    return {"median": median, "q1": low, "q3": high}


def ratio(samples: list[float], reference: list[float]) -> dict[str, float]:
    """Round by round, which cancels slow drifts of the machine."""
    return summary([a / b for a, b in zip(samples, reference, strict=True)])
