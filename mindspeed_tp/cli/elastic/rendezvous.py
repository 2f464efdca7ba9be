"""torchrun's rendezvous, made to go on without any one node, also the one that hosts it."""

from __future__ import annotations

import socket
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch.distributed.elastic.rendezvous import (
    RendezvousConnectionError,
    RendezvousHandler,
    RendezvousInfo,
    RendezvousParameters,
    registry,
)
from torch.distributed.elastic.rendezvous.utils import _matches_machine_hostname
from torch.distributed.launcher.api import LaunchConfig

from mindspeed_tp.cli.elastic.host_file import HostFile, Watch, host_and_port
from mindspeed_tp.cli.elastic.settings import say

#: In seconds, under the names of `--rdzv-conf`. Only the last call is shorter than torchrun's.
_TIMES = {
    "join_timeout": 600,
    "last_call_timeout": 5,
    "keep_alive_interval": 5,
    "keep_alive_max_attempt": 3,
}


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("", 0))
        return int(probe.getsockname()[1])


def elastic_config(config: LaunchConfig, folder: Path) -> LaunchConfig:
    """Returns a config whose nodes can come and go. A fixed number of them may fall to one."""
    options = _TIMES | config.rdzv_configs
    least = config.min_nodes if config.min_nodes < config.max_nodes else 1
    backend, endpoint = config.rdzv_backend, config.rdzv_endpoint
    if backend == "static":
        backend, options["is_host"] = "c10d", options["rank"] == 0
    host = host_and_port(endpoint)[0]
    address = config.local_addr or (host if _matches_machine_hostname(host) else socket.getfqdn())
    file = HostFile(folder)
    # The job may be running without this node, under another host.
    names_another = config.max_nodes > 1 and file.names_another(endpoint)
    if names_another and file.is_touched_within(2 * int(options["keep_alive_interval"])):
        endpoint, options["is_host"] = str(file.read()[0]), False
    return replace(
        config,
        min_nodes=least,
        rdzv_backend=backend,
        rdzv_endpoint=endpoint,
        rdzv_configs=options,
        local_addr=address,
    )


class Rendezvous(RendezvousHandler):
    """Stands in front of torchrun's handler, and replaces that when its host is lost."""

    def __init__(self, handler: Any, config: LaunchConfig, folder: Path) -> None:
        self._handler, self._config, self._endpoint = handler, config, config.rdzv_endpoint
        self.times = {name: int(config.rdzv_configs[name]) for name in _TIMES}
        #: Whether the job has ended for all nodes. An agent that fails alone leaves it to the rest.
        self.is_over = False
        self._rank, self._nodes, self._file = 0, 0, HostFile(folder)
        self._silence = self.times["keep_alive_interval"] * self.times["keep_alive_max_attempt"]
        self._watch: Watch | None = None
        if config.rdzv_backend == "c10d" and config.max_nodes > 1:
            self._file.write(self._endpoint)
            self._watch_host()

    @property
    def use_agent_store(self) -> bool:
        """The ranks get a new store in each round, so that they meet no keys of the last."""
        return False

    def next_rendezvous(self) -> RendezvousInfo:
        while True:
            try:
                joined: RendezvousInfo = self._handler.next_rendezvous()
            except RendezvousConnectionError:
                if self._watch is None:
                    raise
                self._find_host()
            else:
                self._rank, self._nodes = joined.rank, joined.world_size
                return joined

    def num_nodes_waiting(self) -> int:
        """Also counts a node that has gone, for which NCCL would wait until its timeout."""
        try:
            waiting: int = self._handler.num_nodes_waiting()
        except RendezvousConnectionError:
            return 1
        holder = getattr(self._handler, "_state_holder", None)  # The older etcd handler has none.
        return waiting + (holder is not None and len(holder.state.participants) < self._nodes)

    def _find_host(self) -> None:
        self._handler._stop_heartbeats()
        deadline = time.monotonic() + self.times["join_timeout"]
        say(f"lost the rendezvous at {self._endpoint}")
        # Nodes take over in the order of their ranks.
        while self._file.is_touched_within(self._silence * (1 + self._rank)):
            self._endpoint = self._file.read()[0] or self._endpoint
            self._watch_host()
            try:
                return self._connect(is_host=False)
            except RendezvousConnectionError:
                if time.monotonic() > deadline:
                    raise
        self._endpoint = f"{self._config.local_addr}:{free_port()}"
        self._connect(is_host=True)
        self._file.write(self._endpoint)
        self._watch_host()
        return say(f"this node now hosts the rendezvous, at {self._endpoint}")

    def _connect(self, is_host: bool) -> None:
        config, options = self._config, self._config.rdzv_configs | {"is_host": is_host}
        nodes = config.min_nodes, config.max_nodes
        self._handler = registry.get_rendezvous_handler(
            RendezvousParameters(
                "c10d", self._endpoint, config.run_id, *nodes, config.local_addr, **options
            )
        )

    def _watch_host(self) -> None:
        if self._watch:
            self._watch.stop()
        interval = self.times["keep_alive_interval"] / 2
        self._watch = Watch(self._file, self._endpoint, interval, self._silence)

    def shutdown(self) -> bool:
        is_closed = self.is_over and self._handler.shutdown()
        if self._watch:
            self._watch.stop()
        return bool(is_closed)

    def get_backend(self) -> str:
        return str(self._handler.get_backend())

    def get_run_id(self) -> str:
        return str(self._handler.get_run_id())

    def is_closed(self) -> bool:
        return bool(self._handler.is_closed())

    def set_closed(self) -> None:
        self._handler.set_closed()
