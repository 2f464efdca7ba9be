"""Simulates a cluster whose devices fail, under three ways to go on.

Devices fail independently of each other. A replica is one node of 8 devices, as one TP group.
Throughput is relative to the same devices without faults.
"""

from __future__ import annotations

import random
from collections import Counter
from typing import Any

from benchmarks.models import MODELS
from mindspeed_tp.layout import plan, work
from mindspeed_tp.layout.patterns import DENSE_LAYER
from mindspeed_tp.layout.step import Step

NODE = 8
SIZES = (8, 16, 64, 256, 1024, 4096, 16384)
#: A device fails once in 50,000 hours, and is replaced after three days.
HOURS_TO_FAIL, HOURS_TO_REPAIR = 50_000, 72
#: Each failure costs half of the time between two saves, and a restart. A return costs a restart.
HOURS_LOST, HOURS_TO_RESTART = 0.25, 0.05
_MODEL = "Qwen2.5-7B"


def speeds_by_tp() -> dict[int, float]:
    """Returns a replica's speed at each TP size beside that at 8, by the planner's FLOPs."""
    shape, layers = MODELS[_MODEL]
    step = Step(DENSE_LAYER * layers, 4096)
    times = {tp: work.of_layout(plan(shape, tp), step, None).critical_path for tp in range(1, 9)}
    return {tp: times[NODE] / time for tp, time in times.items()}


def _states(nodes: int, failures: int, draw: random.Random) -> Counter[tuple[int, ...]]:
    """Returns the hours spent in each state, which lists the damaged nodes' working devices."""
    hours, down, now = Counter[tuple[int, ...]](), list[tuple[float, int]](), 0.0
    for _ in range(failures):
        failure = now + draw.expovariate(nodes * NODE / HOURS_TO_FAIL)
        while now < failure:
            until = min(down[0][0], failure) if down else failure
            lost = Counter(node for _, node in down).values()
            hours[tuple(sorted(max(NODE - count, 0) for count in lost))] += until - now
            down, now = [each for each in down if each[0] > until], until
        down.append((now + HOURS_TO_REPAIR, draw.randrange(nodes)))
    return hours


def _at_size(devices: int, speeds: dict[int, float], failures: int) -> dict[str, float]:
    nodes = devices // NODE
    hours = _states(nodes, failures, random.Random(devices))
    per_hour = devices / HOURS_TO_FAIL
    running = max(1 - per_hour * (HOURS_LOST + 2 * HOURS_TO_RESTART), 0)

    def average(replicas: Any) -> float:
        return running * sum(replicas(s) * n for s, n in hours.items()) / hours.total() / nodes

    def with_spares(spares: int) -> float:
        """The job has a fixed size, and waits while more nodes are damaged than it has spares."""
        return average(lambda damaged: (nodes - spares) * (len(damaged) <= spares))

    def in_one_layout(damaged: tuple[int, ...]) -> float:
        """All replicas have one TP size, and a node with too few devices drops out."""
        return max(speeds[tp] * (nodes - sum(n < tp for n in damaged)) for tp in speeds)

    spares = range(1, max(map(len, hours)) + 2)
    return {
        "dropping replicas": average(lambda damaged: nodes - len(damaged)),
        "keeping spares": max((with_spares(n) for n in spares if n < nodes), default=0.0),
        "this design": average(in_one_layout),
        "shrinking only damaged replicas": average(
            lambda damaged: nodes - sum(1 - speeds.get(n, 0) for n in damaged)
        ),
        "one down, dropping": 1 - 1 / nodes,
        "one down, this design": in_one_layout((NODE - 1,)) / nodes,
    }


def measure(failures: int = 5000) -> dict[int, dict[str, float]]:
    speeds = speeds_by_tp()
    return {devices: _at_size(devices, speeds, failures) for devices in SIZES}
