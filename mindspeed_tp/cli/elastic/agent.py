"""torchrun's agent, with a check of the devices and a choice of layout before each restart."""

from __future__ import annotations

import json
import os
import signal
import time
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch.distributed import DistError, Store
from torch.distributed.elastic.agent.server.api import (
    RunResult,
    Worker,
    WorkerGroup,
    WorkerSpec,
    WorkerState,
)
from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent

from mindspeed_tp import environment
from mindspeed_tp.cli.elastic.command_line import TRACKER, last_iteration
from mindspeed_tp.cli.elastic.devices import Devices
from mindspeed_tp.cli.elastic.rendezvous import Rendezvous, free_port
from mindspeed_tp.cli.elastic.rounds import GivingUp, History, Report, Rounds
from mindspeed_tp.cli.elastic.settings import say
from mindspeed_tp.errors import UnsupportedError

_DONE = "mindspeed_tp/done"


class _NodesMissing(Exception):
    """The nodes that have come cannot start the job, and it was launched for more."""


class Agent(LocalElasticAgent):
    """Runs one node's ranks.

    Args:
        nodes: How many nodes the first start waits for.
        facts_file: Where the first local rank writes the padded vocabulary.
    """

    _store: Any

    def __init__(
        self,
        spec: WorkerSpec,
        rendezvous: Rendezvous,
        rounds: Rounds,
        devices: Devices,
        nodes: int,
        facts_file: Path,
        **options: Any,
    ) -> None:
        # torchrun would count every restart, and `Rounds` counts only those with no device lost.
        spec.rdzv_handler, spec.max_restarts = rendezvous, 2**30
        super().__init__(spec, **options)
        self._meeting, self._rounds, self._devices = rendezvous, rounds, devices
        self._nodes, self._facts_file, self._name = nodes, facts_file, uuid.uuid4().hex
        self._working, self._has_failed = list(devices.names), False
        self._saves_at_launch = self._saves_seen = rounds.line.saves()

    def _stop_workers(self, worker_group: WorkerGroup, *more: Any, **options: Any) -> None:
        super()._stop_workers(worker_group, *more, **options)
        self._pcontext = None
        # A killed rank's children may still hold its device, or be writing its checkpoint.
        for worker in worker_group.workers:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(worker.id, signal.SIGKILL)

    def _rendezvous(self, worker_group: Any) -> None:
        self._check_devices()
        while True:
            try:
                super()._rendezvous(worker_group)
                break
            except _NodesMissing as reason:
                self._wait_for_another_node(str(reason))
            except DistError:
                if self._nodes == 1:
                    raise
                say("a node was lost while the nodes met")
        ranks = self._start.choice.ranks
        first = next(each for each, n in zip(self._rounds.reports, ranks, strict=True) if n)
        worker_group.master_addr, worker_group.master_port = first.address, first.port

    def _check_devices(self) -> None:
        working = self._devices.passing(self._devices.names)
        for name in self._devices.names:
            if (name in working) != (name in self._working):
                say(f"device {name} {'is back' if name in working else 'has failed its check'}")
        self._working = working

    def _wait_for_another_node(self, reason: str) -> None:
        seconds = self._meeting.times["join_timeout"]
        say(f"waiting up to {seconds} s for another node. {reason}")
        deadline = time.monotonic() + seconds
        while not self._meeting.num_nodes_waiting():
            if time.monotonic() > deadline:
                raise GivingUp(f"No other node has come in {seconds} s. {reason}")
            time.sleep(0.2)

    def _assign_worker_ranks(
        self, store: Store, group_rank: int, group_world_size: int, spec: WorkerSpec
    ) -> list[Worker]:
        store.set(f"mindspeed_tp/report/{group_rank}", json.dumps(self._report(spec)))
        keys = (f"mindspeed_tp/report/{rank}" for rank in range(group_world_size))
        reports = [Report(*json.loads(store.get(key))) for key in keys]
        is_launch = not any(History(*each.history).launched for each in reports)
        if is_launch and group_world_size < self._nodes:
            raise _NodesMissing(f"Only {group_world_size} of {self._nodes} nodes are here.")
        try:
            is_repeat = self._rounds.learn(reports)
            self._start = self._rounds.start()
            news = self._check_launch() if is_launch else []
            is_as_launched = is_launch and self._rounds.has_all_devices
            if not is_as_launched:
                news.append(self._describe_restart(is_repeat))
        except (ValueError, GivingUp) as error:
            is_short = group_world_size < len(self._rounds.history.launched)
            if is_short and isinstance(error, UnsupportedError):
                raise _NodesMissing(str(error)) from error
            self._meeting.is_over = True
            time.sleep(group_world_size > 1)  # The others may still be reading from this process.
            raise
        for line in news:
            say(line)
        self._has_failed = False
        spec.local_world_size = self._start.choice.ranks[group_rank]
        spec.args = tuple(self._start.words)
        os.environ.update(self._start.variables)
        if not is_as_launched:
            os.environ.update(self._devices.showing(self._working[: spec.local_world_size]))
        workers: list[Worker] = super()._assign_worker_ranks(
            store, group_rank, group_world_size, spec
        )
        return workers

    def _report(self, spec: WorkerSpec) -> Report:
        history = self._rounds.history
        if vocabulary := self._facts_file.read_text():
            history = history._replace(vocabulary=int(vocabulary))
        if self._rounds.line.saves() != self._saves_at_launch:
            history = history._replace(has_saved=True)
        # A device's weight is known only where each node holds whole TP groups.
        names, groups = self._devices.names, self._rounds.weights
        by_name = dict(zip(names, groups * len(names), strict=False))
        weights = [
            by_name[name] for name in self._working if groups and len(names) % len(groups) == 0
        ]
        return Report(
            node=self._name,
            address=str(spec.local_addr),
            port=free_port(),
            slots=len(names),
            devices=self._working,
            weights=weights,
            memory=self._rounds.machine.memory,
            has_failed=self._has_failed,
            history=history,
        )

    def _check_launch(self) -> list[str]:
        """Raises if the job could not outlive a device. Otherwise returns what to tell the user."""
        rounds, layouts, news = self._rounds, self._rounds.layouts, []
        environment.speeds_on(layouts.first.tp)
        if sum(rounds.history.launched) > 1 and rounds.has_all_devices:
            choice = layouts.on_one_fewer(rounds.memory, rounds.settings.allow_idle_devices)
            news.append(f"if a device is lost, this job goes on as {choice.parallel}")
        if options := rounds.line.layout_dependent_options():
            news.append(
                f"in another layout its losses will differ from an unbroken run's, because of "
                f"{', '.join(options)}"
            )
        return news

    def _describe_restart(self, is_repeat: bool) -> str:
        history, parallel = self._rounds.history, self._start.choice.parallel
        origin = "where it was launched"
        if history.has_saved:
            origin = f"iteration {self._last_iteration()}"
        if is_repeat:
            limit = self._rounds.settings.max_restarts
            return f"no device was lost; restart {history.restarts} of {limit}, from {origin}"
        return (
            f"going on with {parallel.devices} of {sum(history.launched)} devices, as {parallel}, "
            f"from {origin}"
        )

    def _last_iteration(self) -> int:
        """Raises if a tracker is damaged, since Megatron would then exit as if it had finished."""
        line = self._rounds.line
        if (iteration := last_iteration(line.saves())) is None:
            raise ValueError(
                f"The job has saved, but {TRACKER} in {line.flags.save} names no iteration, as "
                "after a full disk. Write the number of the last complete iter_* folder into it, "
                f"and launch again with --load {line.flags.save}."
            )
        return iteration

    def _start_workers(self, worker_group: WorkerGroup) -> dict[int, Any]:
        return super()._start_workers(worker_group) if worker_group.workers else {}

    def _monitor_workers(self, worker_group: WorkerGroup) -> RunResult:
        if worker_group.workers:
            result = super()._monitor_workers(worker_group)
        else:  # The layout leaves this node idle.
            result = RunResult(WorkerState.HEALTHY)
            with suppress(DistError):  # The rendezvous deals with a lost host.
                if self._store.check([_DONE]):
                    result = RunResult(WorkerState.SUCCEEDED)
        self._has_failed = result.state in (WorkerState.FAILED, WorkerState.UNHEALTHY)
        if result.state == WorkerState.HEALTHY and self._has_regained_a_device():
            return RunResult(WorkerState.UNHEALTHY)  # torchrun then restarts the ranks.
        return result

    def _has_regained_a_device(self) -> bool:
        """Checks the lost devices after each save, when a restart costs no finished step."""
        lost = [name for name in self._devices.names if name not in self._working]
        if not lost or (saves := self._rounds.line.saves()) == self._saves_seen:
            return False
        self._saves_seen = saves
        if not self._rounds.line.goes_on_after(last_iteration(saves)):
            return False
        if not (regained := len(self._devices.passing(lost))):
            return False
        nodes = [len(r.devices) + regained * (r.node == self._name) for r in self._rounds.reports]
        try:
            return self._rounds.best_on(nodes).parallel != self._start.choice.parallel
        except UnsupportedError:
            return False

    def _exit_barrier(self) -> None:
        self._meeting.is_over = True
        with suppress(DistError):
            self._store.set(_DONE, "")
        super()._exit_barrier()
