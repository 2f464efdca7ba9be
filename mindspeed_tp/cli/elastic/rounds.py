"""What the agents tell each other before each start of the ranks, and what follows from that.

Every agent works the same decision out from the same reports, so none of them leads.
"""

from __future__ import annotations

import os
import time
from collections.abc import Sequence
from typing import NamedTuple

from mindspeed_tp import environment
from mindspeed_tp.cli.elastic.command_line import CommandLine, in_layout
from mindspeed_tp.cli.elastic.devices import Machine
from mindspeed_tp.cli.elastic.layouts import Choice, Layouts, Memory
from mindspeed_tp.cli.elastic.settings import Settings

#: The part of a device's memory that a layout's tensors may take.
_USABLE = 0.9
_CONNECTIONS = "CUDA_DEVICE_MAX_CONNECTIONS"


class History(NamedTuple):
    """What is known of the job so far. A node that joins late learns it from the others."""

    #: Each node's devices at the launch. It is empty until the ranks have started once.
    launched: Sequence[int] = ()
    #: The restarts after which all devices had passed.
    restarts: int = 0
    #: Whether it has saved since the launch. An older checkpoint may be of another run.
    has_saved: bool = False
    #: The padded vocabulary, once a rank has reported it.
    vocabulary: int = 0


class Report(NamedTuple):
    node: str
    #: Where the ranks can meet, if this node has the first.
    address: str
    port: int
    #: How many ranks torchrun was to start on this node.
    slots: int
    #: The devices that have passed, and the user's weight for each, if there are any.
    devices: Sequence[str]
    weights: Sequence[str]
    #: The bytes of one device, or 0 on the CPU.
    memory: int
    has_failed: bool
    history: Sequence


class GivingUp(RuntimeError):
    """The job has failed too often, on devices that work."""


class Start(NamedTuple):
    """How the ranks start in one round."""

    choice: Choice
    words: list[str]
    variables: dict[str, str]


class Rounds:
    """Follows one job through its restarts."""

    def __init__(self, line: CommandLine, settings: Settings, machine: Machine) -> None:
        self.line, self.settings, self.machine = line, settings, machine
        self._launch_time = time.monotonic()
        self._connections = os.environ.get(_CONNECTIONS, "8")  # CUDA's default
        self.weights = os.environ.get(environment.WEIGHTS, "").replace(",", " ").split()
        self.history = History()
        self.reports: list[Report] = []

    @property
    def layouts(self) -> Layouts:
        machine = self.machine.backend.device, self.machine.has_te
        return Layouts(self.line, self.history.launched, self.history.vocabulary, *machine)

    @property
    def has_all_devices(self) -> bool:
        return sum(len(each.devices) for each in self.reports) == sum(self.history.launched)

    @property
    def memory(self) -> Memory | None:
        if self.settings.memory:
            return Memory(self.settings.memory, is_certain=True)
        least = min(each.memory for each in self.reports)
        return Memory(_USABLE * least, is_certain=False) if least else None

    def learn(self, reports: list[Report]) -> bool:
        """Takes a round's reports. Returns whether the job has failed with no change of devices."""
        histories = [History(*each.history) for each in reports]
        launched = next((each.launched for each in histories if each.launched), None)
        _, *facts = zip(*histories, strict=True)
        self.history = History(launched or [each.slots for each in reports], *map(max, facts))
        before, now = ({r.node: r.devices for r in each} for each in (self.reports, reports))
        self.reports = reports
        if now != before or not any(each.has_failed for each in reports):
            return False
        self.history = self.history._replace(restarts=self.history.restarts + 1)
        if self.history.restarts > (limit := self.settings.max_restarts or 0):
            raise GivingUp(
                f"The job has failed {limit + 1} time{'s' * bool(limit)} with no device lost, so "
                "the cause is elsewhere. See the ranks' errors above, or raise --max-restarts."
            )
        return True

    def best_on(self, nodes: Sequence[int]) -> Choice:
        return self.layouts.best_on(nodes, self.memory)

    def start(self) -> Start:
        layouts, choice = self.layouts, self.best_on([len(each.devices) for each in self.reports])
        words = self.line.resuming() if self.history.has_saved else self.line.words
        if choice.parallel != layouts.first:
            fixed: dict[str, int | None] = {
                "--global-batch-size": layouts.global_batch,
                "--padded-vocab-size": self.history.vocabulary,
            }
            words = in_layout(words, choice.parallel, layouts.has_experts, fixed)
        # Megatron counts these minutes from its own start.
        minutes = int(time.monotonic() - self._launch_time) // 60
        if minutes and (limit := self.line.flags.exit_duration_in_mins):
            words = [*words, f"--exit-duration-in-mins={max(limit - minutes, 1)}"]
        variables = {environment.WEIGHTS: self._weights(choice)}
        # Megatron demands one connection with TP or CP, except under FSDP.
        if layouts.first.tp == layouts.first.cp == 1 and not self.line.has("--use-torch-fsdp2"):
            variables[_CONNECTIONS] = "1" if choice.parallel.tp > 1 else self._connections
        return Start(choice, words, variables)

    def _weights(self, choice: Choice) -> str:
        """Each device keeps its weight, as long as all TP groups then have the same ones."""
        if self.has_all_devices:
            return ",".join(self.weights)
        by_node = zip(self.reports, choice.ranks, strict=True)
        weights, tp = (
            [w for each, ranks in by_node for w in each.weights[:ranks]],
            choice.parallel.tp,
        )
        is_alike = weights == weights[:tp] * (choice.parallel.devices // tp)
        return ",".join(weights[:tp]) if is_alike else ""
