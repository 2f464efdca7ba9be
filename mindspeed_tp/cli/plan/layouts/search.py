"""Lists the layouts that a job can take on some nodes' devices, fastest first."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from itertools import count, product
from math import gcd
from typing import NamedTuple

from mindspeed_tp.cli.plan.layouts import estimate
from mindspeed_tp.cli.plan.layouts.blocks import Blocks
from mindspeed_tp.cli.plan.layouts.estimate import Load, Memory, Seconds
from mindspeed_tp.cli.plan.layouts.job import Hardware, Parallel, Training
from mindspeed_tp.cli.plan.layouts.placement import Placement
from mindspeed_tp.errors import UnsupportedError
from mindspeed_tp.hf.sizes import ModelSizes
from mindspeed_tp.layout.decision import Stock, Unaligned, decide
from mindspeed_tp.layout.options import Options

#: Above these, a PP size is tried only if it divides the devices, and a CP size not at all.
_MOST_STAGES, _MOST_CONTEXT_RANKS = 16, 16
#: A CP size above 2 is tried only if it leaves each rank this many tokens.
_LEAST_TOKENS = 2048
#: The microbatches for each device, where the global batch is open.
OPEN_BATCH = 8


class Candidate(NamedTuple):
    parallel: Parallel
    #: Whether some TP group lies on two nodes.
    spans_nodes: bool
    memory: Memory
    seconds: Seconds
    #: Whether it gets stock's layers, and whether stock could run it.
    has_stock_layers: bool
    suits_stock: bool


@dataclass
class Search:
    """Estimates each layout of one job."""

    model: ModelSizes
    training: Training
    hardware: Hardware
    #: Returns the options that decide the layers, for the model with a layout's sizes.
    options_for: Callable[[ModelSizes, Parallel], Options]
    #: The sizes to try, under the names of `Parallel`. One that is absent is open.
    sizes: dict[str, Collection[int]] = field(default_factory=dict)
    placement: Placement = field(default_factory=Placement)
    #: Each TP rank's speed, if they differ.
    speeds: tuple[int, ...] = ()
    #: The layouts that the last search has found to be refused.
    refused: list[Parallel] = field(default_factory=list, init=False)

    def __post_init__(self) -> None:
        self._stages = cache(lambda pp: estimate.stages_of(self.model, self.layers_on(pp)))
        self._decide, self._blocks = cache(self._new_decision), cache(self._new_blocks)
        self._load = cache(estimate.load_of)

    def on(self, nodes: Sequence[int], as_stock: bool = False) -> list[Candidate]:
        """Returns the layouts for nodes with these numbers of devices, fastest first.

        `as_stock` leaves out those that stock cannot run, and gives the others equal shards.
        """
        found, self.refused = [], []
        devices, largest = sum(nodes), max(nodes)
        for parallel, spans_nodes in self._layouts(nodes):
            node = 0 if spans_nodes else largest
            if candidate := self.estimate(parallel, devices, node, as_stock):
                found.append(candidate)
        return sorted(found, key=lambda each: (sum(each.seconds), sum(each.memory)))

    def estimate(
        self, parallel: Parallel, devices: int, node: int, as_stock: bool = False
    ) -> Candidate | None:
        """Returns None if refused. `node` is a node's devices, or 0 if TP groups span nodes."""
        tp, pp, dp, cp, ep, etp = parallel
        experts, sizes = self.model.shape.experts, Parallel(tp, 1, 1, cp, 1, etp)
        # The layers depend on the EP size only by whether it divides the experts.
        like = sizes._replace(ep=self._uneven_ep) if experts and experts.number % ep else sizes
        suits_stock = isinstance(self._decide(like, True), Stock)
        if isinstance(decision := self._decide(like, as_stock), str):
            self.refused.append(parallel)
            return None
        if as_stock and not suits_stock:
            return None
        blocks = self._blocks(sizes, as_stock)
        loads: list[tuple[Load, list[int]]] = [
            (self._load(stage, blocks, ep), ranks) for stage, ranks in self._stages(pp).items()
        ]
        microbatches = self.global_batch(devices) / (self.training.micro_batch * dp)
        return Candidate(
            parallel,
            node == 0,
            estimate.peak_memory(loads, blocks, parallel, microbatches),
            estimate.step_time(loads, blocks, parallel, microbatches, self.hardware, node),
            isinstance(decision, Stock),
            suits_stock,
        )

    def layers_on(self, pp: int) -> list[int]:
        return self.placement.counts(self.model.layers, pp)

    def refusal(self, parallel: Parallel) -> str:
        return f"At {parallel}: {self._decide(parallel, False)}"

    @cached_property
    def _uneven_ep(self) -> int:
        assert self.model.shape.experts is not None
        return next(ep for ep in count(2) if self.model.shape.experts.number % ep)

    def global_batch(self, devices: int) -> int:
        return self.training.global_batch or OPEN_BATCH * devices * self.training.micro_batch

    def _new_decision(self, sizes: Parallel, as_stock: bool) -> Stock | Unaligned | str:
        """Returns the decision, or why it is refused."""
        model = self.model.changed(
            expert_model_parallel_size=sizes.ep, expert_tensor_parallel_size=sizes.etp
        )
        options = self.options_for(model, sizes)
        is_split = self.training.sequence_parallel
        options = replace(options, sequence=self.training.length // sizes.cp if is_split else None)
        shape = replace(model.shape, speeds=self.speeds)
        if as_stock:  # Stock has its own libraries, and ignores our settings.
            shape, options = model.shape, replace(options, required=(), preferred=())
        try:
            return decide(shape, sizes.tp, options)
        except UnsupportedError as error:
            return str(error)

    def _new_blocks(self, sizes: Parallel, as_stock: bool) -> Blocks:
        decision = self._decide(sizes, as_stock)
        assert not isinstance(decision, str)  # A layout with uneven experts is refused for more.
        if isinstance(decision, Stock):  # Its equal shards wait for the slowest rank.
            decision = Stock(replace(decision.shape, speeds=self.speeds))
        return Blocks(self.model, decision, sizes.tp, sizes.cp, self.training)

    def _layouts(self, nodes: Sequence[int]) -> Iterator[tuple[Parallel, bool]]:
        """Yields each layout with as many replicas as fit, and whether a TP group spans nodes."""
        devices, model, length = sum(nodes), self.model, self.training.length
        by_size = Counter(nodes)
        open_sizes = {
            "tp": range(1, max(nodes) + 1),
            "pp": [n for n in range(1, model.layers + 1) if n <= _MOST_STAGES or devices % n == 0],
            "cp": range(1, min(max(length // _LEAST_TOKENS, 2), _MOST_CONTEXT_RANKS) + 1),
        }
        tps, pps, cps = (self.sizes.get(name, each) for name, each in open_sizes.items())
        cps = [cp for cp in cps if cp == 1 or length % (2 * cp) == 0]
        for tp, pp, cp in product(tps, [pp for pp in pps if pp <= model.layers], cps):
            within_nodes = sum(times * (size // tp) for size, times in by_size.items()) // (pp * cp)
            across_nodes = devices // (tp * pp * cp)
            yield from ((each, False) for each in self._with_replicas(tp, pp, cp, within_nodes))
            # Where a node has devices left over, and not only because TP does not divide its size.
            if across_nodes > within_nodes and (within_nodes == 0 or len(by_size) > 1):
                for each in self._with_replicas(tp, pp, cp, across_nodes):
                    if each.dp > within_nodes:
                        yield each, True

    def _with_replicas(self, tp: int, pp: int, cp: int, most: int) -> Iterator[Parallel]:
        """Yields a layout for each EP and expert TP size, with the largest DP size up to `most`."""
        if not (most := self._largest_dp(most, 1)):
            return
        if (experts := self.model.shape.experts) is None:
            yield Parallel(tp, pp, most, cp, 1, tp)
            return
        for etp in self.sizes.get("etp", sorted({1, tp})):
            for_all = _divisors(tp * cp * most // etp, experts.number)
            for ep in self.sizes.get("ep", sorted({*for_all, *_divisors(experts.number)})):
                multiple = etp * ep // gcd(etp * ep, tp * cp)
                if ep <= experts.number and (dp := self._largest_dp(most, multiple)):
                    yield Parallel(tp, pp, dp, cp, ep, etp)

    def _largest_dp(self, most: int, multiple: int) -> int:
        """Returns the largest allowed DP size up to `most` that `multiple` divides, or else 0."""
        allowed = self.sizes.get("dp")
        if allowed is None and (batch := self.training.global_batch):
            allowed = _divisors(batch // self.training.micro_batch, most)
        if allowed is None:
            return most // multiple * multiple
        return max((dp for dp in allowed if dp <= most and dp % multiple == 0), default=0)


@cache
def _divisors(number: int, most: int | None = None) -> tuple[int, ...]:
    return tuple(n for n in range(1, min(number, most or number) + 1) if number % n == 0)


def ranks_by_node(candidate: Candidate, nodes: Sequence[int]) -> list[int]:
    """Returns how many ranks each node runs. Unless they must, TP groups do not span nodes."""
    unit = 1 if candidate.spans_nodes else candidate.parallel.tp
    left, counts = candidate.parallel.devices, []
    for devices in nodes:
        counts.append(min(devices // unit * unit, left))
        left -= counts[-1]
    return counts
