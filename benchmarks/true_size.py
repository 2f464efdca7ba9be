"""One rank of Qwen2.5-7B at TP 8 and its true size, against padding. Collectives take no time.

Stock can pad the heads alone, to 32 in 4 groups, or the groups too, to 32 in 8. Each runs on
stock's layers and on our kernels. On a CPU the model is tiny, and the figures mean nothing.
"""

from __future__ import annotations

import gc
import os
import statistics
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch

from benchmarks import host_work, one_rank, timing
from benchmarks.models import MODELS
from mindspeed_tp import environment
from mindspeed_tp.backends import current_backend
from mindspeed_tp.backends.libraries import has_te
from mindspeed_tp.layout import ModelShape

RANKS = 8
#: At this length the device waits for the host, so a step's time is the host's.
SHORT = 64


def measure(rounds: int) -> list[dict[str, Any]]:
    """Runs on a pool of one rank, whose process group it replaces."""
    shape, layers = MODELS["Qwen2.5-7B"]
    length = 4096
    if current_backend().is_host:
        shape, layers, length = host_work.QWEN, 1, 2 * SHORT
    contenders = {
        "mindspeed-tp, rank 0 (4 heads)": (shape, "adaptor", 0),
        "mindspeed-tp, rank 1 (3 heads, K and V)": (shape, "adaptor", 1),
    }
    for groups in (4, 8):
        for name, code in (("stock", "stock"), ("our kernels", "forced")):
            padded = replace(shape, heads=32, groups=groups)
            contenders[f"32 heads in {groups} groups, {name}"] = padded, code, 0
    sizes = {"layers": layers, "length": length, "te": has_te()}
    results = []
    for name, (each, code, rank) in contenders.items():
        results.append({"name": name} | sizes | _of_rank(each, code, rank, layers, length, rounds))
        gc.collect()
    return results


def _of_rank(
    shape: ModelShape, code: str, rank: int, layers: int, length: int, rounds: int
) -> dict[str, float]:
    from benchmarks import megatron_model
    from mindspeed_tp_patches import stock_megatron

    one_rank.become(rank, RANKS)
    os.environ[environment.FORCE] = str(int(code == "forced"))
    # Without Apex, stock has no norm for sequence parallelism.
    with stock_megatron("stand_ins.norm") if code == "stock" else nullcontext():
        model = megatron_model.in_ddp(shape, layers, length, torch.bfloat16, has_te())

        def step_of(tokens: int) -> Callable[[], None]:
            ids = torch.randint(shape.vocabulary or 1, (1, tokens)).cuda()
            return lambda: model(ids, None, None, labels=ids).mean().backward()

        def seconds(step: Callable[[], None]) -> float:
            return statistics.median([timing.timed(step) for _ in range(2 + rounds)][2:])

        torch.cuda.reset_peak_memory_stats()
        return {
            "seconds": seconds(step_of(length)),
            "peak_bytes": torch.cuda.max_memory_allocated(),
            "syncs": _syncs(step_of(length)),
            "host_seconds": seconds(step_of(SHORT)),
        }


def _syncs(step: Callable[[], None]) -> int:
    if current_backend().device != "cuda":
        return 0
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        step()
        torch.cuda.set_sync_debug_mode("default")
    return sum("called a synchronizing" in str(each.message) for each in caught)
