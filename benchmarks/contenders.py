"""The ways to train one model, each on ranks of its own."""

from __future__ import annotations

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch

from benchmarks import time_shares, timing
from benchmarks.memory import memory_meter
from mindspeed_tp import environment
from mindspeed_tp.backends import current_backend
from mindspeed_tp.backends.libraries import has_te
from mindspeed_tp.layout import ModelShape, alternatives
from mindspeed_tp.local_ranks.pool import RankPool, shares_a_gpu

OURS, ONE_RANK = "mindspeed-tp", "one rank, our kernels"
PADDED, NOT_SHARING = "padded, our kernels", "mindspeed-tp, without sharing"
CROWDED = "one rank, while the other cores do the same"

Code = Literal["adaptor", "forced", "stock", "adaptor with te", "stock with te", "dtensor"]


@dataclass(frozen=True)
class Contender:
    code: Code
    shape: ModelShape
    layers: int
    length: int
    ranks: int
    #: How many such runs share the machine.
    copies: int = 1
    may_balance: bool = True


def ways_around(shape: ModelShape, layers: int, length: int, ranks: int) -> dict[str, Contender]:
    def padded(code: Code, size: int) -> Contender:
        padded_length = alternatives.round_up(length, size)
        return Contender(code, alternatives.padded(shape, size), layers, padded_length, size)

    smaller = alternatives.largest_dividing(shape, ranks)
    contenders = {
        OURS: Contender("adaptor", shape, layers, length, ranks),
        NOT_SHARING: Contender("adaptor", shape, layers, length, ranks, may_balance=False),
        "padded, stock": padded("stock", ranks),
        PADDED: padded("forced", ranks),
        "padded, DTensor": padded("dtensor", ranks),
        "largest TP that divides, stock": padded("stock", smaller),
        "largest TP that divides, our kernels": padded("forced", smaller),
        ONE_RANK: padded("forced", 1),
        # A control: how much ranks that never talk slow each other down on this machine.
        CROWDED: replace(padded("forced", 1), copies=ranks),
    }
    if current_backend().device != "cpu":
        del contenders[CROWDED]
    if contenders["padded, DTensor"].shape.groups % ranks:  # It cannot share a group among ranks.
        even = alternatives.padded(shape, ranks)
        groups = alternatives.round_up(shape.groups, ranks)
        wider = replace(even, groups=groups, heads=alternatives.round_up(even.heads, groups))
        contenders["padded, DTensor"] = replace(contenders["padded, DTensor"], shape=wider)
    if shares_a_gpu(ranks):  # DTensor's collectives are coalesced, which gloo lacks on a GPU.
        del contenders["padded, DTensor"]
    if has_te():
        contenders[f"{OURS} with TE"] = replace(contenders[OURS], code="adaptor with te")
        contenders["padded, stock with TE"] = padded("stock with te", ranks)
    return contenders


def on_our_kernels(shape: ModelShape, layers: int, length: int, ranks: int) -> dict[str, Contender]:
    every = ways_around(shape, layers, length, ranks)
    return {name: every[name] for name in (OURS, NOT_SHARING, PADDED, CROWDED) if name in every}


def race(contenders: dict[str, Contender], rounds: int, reference: str = OURS) -> dict[str, Any]:
    """Each contender's step time, that time over the reference's, and its ranks' memory."""
    with ExitStack() as pools:
        steps, memory = {}, {}
        for contender in dict.fromkeys(contenders.values()):  # Some names mean the same run.
            copies = _start(contender, pools)
            memory[contender] = _on_all(copies, prepare, contender)[0]
            steps[repr(contender)] = lambda copies=copies: max(
                map(max, _on_all(copies, timed_step))
            )
        samples = timing.alternate(steps, rounds)
    return {
        name: {
            "ranks": contender.ranks,
            "heads": contender.shape.heads,
            "groups": contender.shape.groups,
            "seconds": timing.summary(samples[repr(contender)]),
            "relative_time": timing.ratio(
                samples[repr(contender)], samples[repr(contenders[reference])]
            ),
            "peak_bytes": [peak for peak, _ in memory[contender]],
            "resting_bytes": [resting for _, resting in memory[contender]],
        }
        for name, contender in contenders.items()
    }


def profile(contender: Contender, rounds: int) -> list[dict[str, float]]:
    """For each rank, its seconds by kind of work."""
    with ExitStack() as pools:
        copies = _start(contender, pools)
        _on_all(copies, prepare, contender)
        return _on_all(copies, _profiled_steps, rounds)[0]


def _start(contender: Contender, pools: ExitStack) -> list[RankPool]:
    return [
        pools.enter_context(closing(RankPool(contender.ranks))) for _ in range(contender.copies)
    ]


def _on_all(pools: list[RankPool], *job: Any) -> list[Any]:
    with ThreadPoolExecutor() as threads:
        results = list(threads.map(lambda pool: pool.run(*job), pools))
    for pool in pools:  # Idle ranks would take time from the contender whose turn it is.
        pool.pause()
    return results


_step: Callable[[], None]


def prepare(contender: Contender) -> tuple[int, int]:
    """On a rank: builds and warms up the model. Returns the bytes at a step's peak, and after."""
    global _step
    from benchmarks import dtensor_model, megatron_model
    from mindspeed_tp_patches.installation import keep_only

    os.environ[environment.FORCE] = str(int(contender.code == "forced"))
    if not contender.may_balance:
        os.environ[environment.SHARE] = "0"
    if contender.code.startswith("stock"):
        keep_only("stand_ins.norm")  # Without Apex, stock has no norm for sequence parallelism.
    dtype = torch.float32 if current_backend().device == "cpu" else torch.bfloat16
    torch.manual_seed(0)
    text = torch.randint(contender.shape.vocabulary or 1, (1, contender.length + 1)).cuda()
    model = (contender.shape, contender.layers, text, dtype)
    with memory_meter() as memory:
        if contender.code == "dtensor":
            _step = dtensor_model.make_step(*model)
        else:
            _step = megatron_model.make_step(*model, te=contender.code.endswith("with te"))
        _step()
        memory.reset_peak()
        _step()
        return memory.peak, memory.current


def timed_step() -> float:
    return timing.timed(_step)


def _profiled_steps(rounds: int) -> dict[str, float]:
    return time_shares.of_step(_step, rounds)
