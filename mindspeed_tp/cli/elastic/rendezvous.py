"""torchrun's rendezvous, made to go on without any one node, also the one that hosts it.

Each agent that reaches the rendezvous keeps touching a file beside the checkpoints, which names the
host. An agent that loses the host takes over only once nobody touches that file any more. So a node
that is merely cut off never starts a second job on the same checkpoints.
"""

from __future__ import annotations

import os
import socket
import threading
import time
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import Any

from torch.distributed import TCPStore
from torch.distributed.elastic.rendezvous import (
    RendezvousConnectionError,
    RendezvousHandler,
    RendezvousInfo,
    RendezvousParameters,
    registry,
)
from torch.distributed.elastic.rendezvous.utils import (
    _matches_machine_hostname,
    parse_rendezvous_endpoint,
)
from torch.distributed.launcher.api import LaunchConfig

from mindspeed_tp.cli.elastic.settings import say

HOST_FILE = ".mindspeed_tp_rendezvous"
#: In seconds, under the names of `--rdzv-conf`. Only the last call is shorter than torchrun's.
_TIMES = {
    "join_timeout": 600,
    "last_call_timeout": 5,
    "keep_alive_interval": 5,
    "keep_alive_max_attempt": 3,
}
_C10D_PORT = 29400
_POLL_SECONDS = 0.2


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
    host = parse_rendezvous_endpoint(endpoint, _C10D_PORT)[0]
    address = config.local_addr or (host if _matches_machine_hostname(host) else socket.getfqdn())
    file = HostFile(folder / HOST_FILE)
    # The job may be running without this node, under another host.
    names_another = config.max_nodes > 1 and file.read()[0] not in (None, endpoint)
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


class HostFile:
    def __init__(self, path: Path) -> None:
        self.path = path

    def read(self) -> tuple[str | None, int]:
        """Returns the endpoint, and when the file was touched. Opening it defeats NFS's cache."""
        try:
            with self.path.open() as file:
                return file.read(), os.fstat(file.fileno()).st_mtime_ns
        except FileNotFoundError:
            return None, 0

    def write(self, endpoint: str) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        partial = self.path.with_suffix(f".{socket.gethostname()}.{os.getpid()}")
        partial.write_text(endpoint)
        partial.replace(self.path)

    def is_touched_within(self, seconds: float) -> bool:
        before, deadline = self.read(), time.monotonic() + seconds
        while self.read() == before and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        return self.read() != before


class Rendezvous(RendezvousHandler):
    """Stands in front of torchrun's handler, and replaces that when its host is lost."""

    def __init__(self, handler: Any, config: LaunchConfig, folder: Path) -> None:
        self._handler, self._config, self._endpoint = handler, config, config.rdzv_endpoint
        self.times = {name: int(config.rdzv_configs[name]) for name in _TIMES}
        self._rank, self._nodes = 0, 0
        self._file: HostFile | None = None
        self._probe: TCPStore | None = None
        if config.rdzv_backend == "c10d" and config.max_nodes > 1:
            self._file = HostFile(folder / HOST_FILE)
            self._announce()
            threading.Thread(target=self._keep_touching, daemon=True).start()

    @property
    def use_agent_store(self) -> bool:
        """The ranks get a new store in each round, so that they meet no keys of the last."""
        return False

    def next_rendezvous(self) -> RendezvousInfo:
        while True:
            try:
                joined: RendezvousInfo = self._handler.next_rendezvous()
            except RendezvousConnectionError:
                if self._file is None:
                    raise
                self._find_host(self._file)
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

    def _find_host(self, file: HostFile) -> None:
        self._probe = None
        self._handler._stop_heartbeats()
        silence = self.times["keep_alive_interval"] * self.times["keep_alive_max_attempt"]
        deadline = time.monotonic() + self.times["join_timeout"]
        say(f"lost the rendezvous at {self._endpoint}")
        # Nodes take over in the order of their ranks.
        while file.is_touched_within(silence * (1 + self._rank)):
            try:
                return self._connect(file.read()[0] or self._endpoint, is_host=False)
            except RendezvousConnectionError:
                if time.monotonic() > deadline:
                    raise
        self._connect(f"{self._config.local_addr}:{free_port()}", is_host=True)
        return say(f"this node now hosts the rendezvous, at {self._endpoint}")

    def _connect(self, endpoint: str, is_host: bool) -> None:
        config, options = self._config, self._config.rdzv_configs | {"is_host": is_host}
        nodes = config.min_nodes, config.max_nodes
        self._handler = registry.get_rendezvous_handler(
            RendezvousParameters(
                "c10d", endpoint, config.run_id, *nodes, config.local_addr, **options
            )
        )
        self._endpoint = endpoint
        self._announce()

    def _announce(self) -> None:
        assert self._file is not None
        host, port = parse_rendezvous_endpoint(self._endpoint, _C10D_PORT)
        # A connection of its own, since the handler's is busy while it waits for other nodes.
        self._probe = TCPStore(host, port, timeout=timedelta(seconds=60))
        if self._file.read()[0] != self._endpoint:
            self._file.write(self._endpoint)

    def _keep_touching(self) -> None:
        assert self._file is not None
        while True:
            if (probe := self._probe) is not None:
                try:
                    probe.check(["alive"])
                except RuntimeError:  # how stores fail
                    self._probe = None if self._probe is probe else self._probe
                else:
                    with suppress(OSError):
                        os.utime(self._file.path)
            time.sleep(self.times["keep_alive_interval"] / 2)

    def shutdown(self) -> bool:
        self._probe = None
        return bool(self._handler.shutdown())

    def get_backend(self) -> str:
        return str(self._handler.get_backend())

    def get_run_id(self) -> str:
        return str(self._handler.get_run_id())

    def is_closed(self) -> bool:
        return bool(self._handler.is_closed())

    def set_closed(self) -> None:
        self._handler.set_closed()
