"""Measures how fast each of `doctor`'s ranks multiplies matrices."""

from __future__ import annotations

import time

import torch
import torch.distributed as dist

from mindspeed_tp.backends import current_backend
from mindspeed_tp.cli.doctor.ranks import worst

#: All ranks work for this long at once, so that a limit on power, or a busy core, shows.
_SECONDS = 1.0


def measure() -> list[float]:
    """Returns each rank's FLOP/s, on all ranks."""
    size, dtype = (512, torch.float32) if current_backend().is_host else (8192, torch.bfloat16)
    matrix = torch.randn(size, size, dtype=dtype).cuda()
    _multiply(matrix, _SECONDS / 4)  # to warm up
    worst(0)  # a barrier
    speeds = torch.zeros(dist.get_world_size()).cuda()
    speeds[dist.get_rank()] = 2 * size**3 * _multiply(matrix, _SECONDS)
    dist.all_reduce(speeds)
    return speeds.tolist()


def _multiply(matrix: torch.Tensor, seconds: float) -> float:
    """Squares `matrix` again and again for about that long. Returns the products per second."""
    start, count = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < seconds:
        for _ in range(4):
            matrix @ matrix
        torch.cuda.synchronize()
        count += 4
    return count / elapsed
