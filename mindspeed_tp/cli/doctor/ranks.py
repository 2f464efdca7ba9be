"""Lets all of `doctor`'s ranks agree on an error or on a time."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Callable

import torch
import torch.distributed as dist


def world() -> dist.ProcessGroup:
    assert dist.group.WORLD is not None
    return dist.group.WORLD


def worst(error: float) -> float:
    """Returns the largest error of any rank, counting NaN as infinity."""
    largest = torch.tensor([math.inf if math.isnan(error) else error], dtype=torch.float32).cuda()
    dist.all_reduce(largest, dist.ReduceOp.MAX)
    return largest.item()


def seconds(function: Callable[[], object]) -> float:
    """Returns the time from a common start until the slowest rank's device is idle."""
    worst(0)  # a barrier
    begun = time.perf_counter()
    function()
    torch.cuda.synchronize()
    return worst(time.perf_counter() - begun)


def median_seconds(function: Callable[[], object]) -> float:
    """Returns the median of five runs, after two that warm up."""
    return statistics.median([seconds(function) for _ in range(7)][2:])


def seconds_in_turns(first: Callable[[], object], second: Callable[[], object]) -> list[float]:
    """Times two functions. Their ratio is taken in each round, since a machine's speed drifts."""
    rounds = [(seconds(first), seconds(second)) for _ in range(9)][2:]
    of_first = statistics.median(each for each, _ in rounds)
    return [of_first, of_first * statistics.median(b / a for a, b in rounds)]
