"""Races weighted shards against equal ones, on two CPU ranks of which one runs at half speed.

Each rank has a core to itself. The second shares its core with a loop that never sleeps.
"""

from __future__ import annotations

import os
import subprocess
import sys
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

from benchmarks import contenders, timing
from benchmarks.contenders import Contender
from mindspeed_tp import environment
from mindspeed_tp.cli.doctor import speeds
from mindspeed_tp.layout import ModelShape
from mindspeed_tp.local_ranks.pool import RankPool

WEIGHTS = {"equal shards": "", "weights 2,1": "2,1"}


def _take_core(cores: list[int], weights: str) -> None:
    os.environ[environment.WEIGHTS] = weights
    for thread in os.listdir("/proc/self/task"):
        os.sched_setaffinity(int(thread), [cores[int(os.environ["RANK"])]])


def _step(pool: RankPool) -> float:
    seconds = max(pool.run(contenders.timed_step))
    pool.pause()
    return seconds


def race(shape: ModelShape, layers: int, length: int, rounds: int) -> dict[str, Any]:
    cores = sorted(os.sched_getaffinity(0))[:2]
    with ExitStack() as stack:
        pools = {name: stack.enter_context(closing(RankPool(2))) for name in WEIGHTS}
        for name, pool in pools.items():
            pool.run(_take_core, cores, WEIGHTS[name])
            pool.run(contenders.prepare, Contender("forced", shape, layers, length, 2))
            pool.pause()
        loop = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
        stack.callback(loop.kill)
        os.sched_setaffinity(loop.pid, cores[1:])
        measured = [pools["equal shards"].run(speeds.measure)[0] for _ in range(5)]
        samples = timing.alternate({name: partial(_step, pools[name]) for name in pools}, rounds)
    return {
        "the first rank's speed over the second's": timing.summary([a / b for a, b in measured]),
        **{f"{name}, s": timing.summary(each) for name, each in samples.items()},
        "gain": timing.ratio(*samples.values()),
    }
