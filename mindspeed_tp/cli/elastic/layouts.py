"""Chooses the layout in which a job goes on with the devices that it has left."""

from __future__ import annotations

import argparse
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

from mindspeed_tp.cli.elastic.command_line import CommandLine
from mindspeed_tp.cli.plan import inputs
from mindspeed_tp.cli.plan.layouts import report
from mindspeed_tp.cli.plan.layouts.job import Parallel, as_size
from mindspeed_tp.cli.plan.layouts.search import Candidate, ranks_by_node
from mindspeed_tp.errors import UnsupportedError

#: For the estimates, until a rank has reported the tokenizer's.
_ASSUMED_VOCABULARY = 2**17


class Choice(NamedTuple):
    parallel: Parallel
    #: How many ranks each node runs.
    ranks: list[int]


class Memory(NamedTuple):
    """The bytes that a layout may take on a device."""

    limit: float
    #: Unless the user has given that limit, whatever the first layout needs also fits.
    is_certain: bool


class Layouts:
    """The layouts that keep a job's model, global batch and order of data.

    Args:
        launched: Each node's devices at the launch.
        vocabulary: The padded vocabulary, if it is known.
    """

    def __init__(
        self,
        line: CommandLine,
        launched: Sequence[int],
        vocabulary: int | None,
        device: str,
        has_te: bool,
    ) -> None:
        self.launched, self.first = list(launched), line.parallel_on(sum(launched))
        flags = argparse.Namespace(**vars(line.flags))
        self.global_batch = flags.global_batch_size or flags.micro_batch_size * self.first.dp
        flags.global_batch_size = self.global_batch
        flags.padded_vocab_size = vocabulary or flags.padded_vocab_size
        flags.vocab_size = flags.vocab_size or _ASSUMED_VOCABULARY
        try:
            model = inputs.model_of(flags)
        except ValueError as error:
            raise UnsupportedError(
                f"--elastic must plan the job from its flags. {error}"
            ) from error
        self.has_experts = model.shape.experts is not None
        search = inputs.search_of(flags, model, device, has_te, **self._sizes(line))
        is_split = flags.sequence_parallel or self.has_experts
        self._search = replace(
            search, training=replace(search.training, sequence_parallel=is_split)
        )

    def _sizes(self, line: CommandLine) -> dict[str, Collection[int]]:
        """A script may not be written for PP or CP, so only a job that has them keeps them."""
        first = self.first
        sizes: dict[str, Collection[int]] = {
            "tp": range(1, max(*self.launched, first.tp) + 1),
            "cp": [cp for cp in range(1, first.cp + 1) if first.cp % cp == 0],
        }
        kept = {
            "pp": first.pp == 1 or line.needs_its_stages,
            "dp": line.needs_its_dp_size,
            "cp": line.has("--hierarchical-context-parallel-sizes"),
            "etp": first.etp == 1,  # Experts with biases cannot be split.
        }
        return sizes | {name: [getattr(first, name)] for name in kept if kept[name]}

    def _on(self, nodes: Sequence[int]) -> list[Candidate]:
        found = self._search.on(nodes)
        if not found:
            raise report.no_layout(self._search, sum(nodes))
        # Some dispatchers and overlaps need expert parallelism.
        return [each for each in found if each.parallel.ep > 1 or self.first.ep == 1] or found

    def best_on(self, nodes: Sequence[int], memory: Memory | None) -> Choice:
        """Returns the fastest layout that fits on nodes with so many devices each."""
        if sorted(nodes) == sorted(self.launched):
            return Choice(self.first, list(nodes))
        if not any(nodes):
            raise UnsupportedError("No device has passed its check.")
        first = self._search.estimate(self.first, sum(self.launched), max(self.launched))
        limit = memory.limit if memory else None
        if memory and first and not memory.is_certain:
            limit = max(memory.limit, sum(first.memory))
        found = self._on(nodes)
        if not (fitting := report.fitting_in(found, limit)):
            least = min(found, key=lambda each: sum(each.memory))
            assert limit is not None
            raise UnsupportedError(
                f"Nothing fits on {sum(nodes)} devices of {as_size(limit)}. The smallest layout, "
                f"{least.parallel}, needs {as_size(sum(least.memory) - limit)} more on each. "
                "Use --recompute-granularity full, or give a larger --memory."
            )
        return Choice(fitting[0].parallel, ranks_by_node(fitting[0], nodes))

    def on_one_fewer(self, memory: Memory | None, allows_idle: bool) -> Choice:
        """Raises if the job could not go on with one device fewer."""
        nodes = [*self.launched[:-1], self.launched[-1] - 1]
        try:
            choice = self.best_on(nodes, memory)
        except UnsupportedError as error:
            raise UnsupportedError(f"This job could not outlive a device. {error}") from error
        most = max(self._on(nodes), key=lambda each: each.parallel.devices)
        if (refusal := report.refusal_of_more(self._search, most)) and not allows_idle:
            raise UnsupportedError(
                f"On {sum(nodes)} devices this job would be refused. {refusal} Or add "
                f"--allow-idle-devices, and it would go on with {choice.parallel.devices}."
            )
        return choice
