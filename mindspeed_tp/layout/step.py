"""Describes the step that `plan` predicts: one microbatch, on the fewest devices that run it."""

from __future__ import annotations

from math import lcm
from typing import NamedTuple

from mindspeed_tp.layout import cost, load_balancing, patterns
from mindspeed_tp.layout.model import ModelLayout, ModelShape
from mindspeed_tp.layout.queries import Document, Queries

BF16_BYTES = 2


class Step(NamedTuple):
    #: A symbol of `patterns` for each block, also for those of multi-token prediction.
    pattern: str = patterns.DENSE_LAYER
    length: int = cost.REFERENCE_LENGTH
    batch: int = 1
    #: How many experts a token visits.
    top_k: int = 0
    mtp_layers: int = 0

    def blocks(self, symbol: str) -> int:
        return self.pattern.count(symbol)

    def attention(self, layout: ModelLayout) -> load_balancing.Call:
        """Returns the step's attention call, which is causal with one document per sample."""
        whole = range(self.length)
        queries = Queries((Document(whole, (whole,)),), reach=(-1, 0))
        sizes = self.batch, *layout.shape.key_and_value_size, BF16_BYTES
        return load_balancing.Call(layout.attention, cost.projections(layout), queries, *sizes)


class Place(NamedTuple):
    """A device's rank in each group."""

    tp: int
    expert_tp: int
    ep: int


def places(shape: ModelShape, ranks: int) -> list[Place]:
    """Returns each device's ranks, in Megatron's order. Experts may need more than `ranks`."""
    width, parallel = (shape.experts.ranks, shape.experts.parallel) if shape.experts else (1, 1)
    devices = range(device_count(shape, ranks))
    return [Place(n % ranks, n % width, n // width % parallel) for n in devices]


def device_count(shape: ModelShape, ranks: int) -> int:
    return lcm(ranks, shape.experts.ranks * shape.experts.parallel) if shape.experts else ranks
