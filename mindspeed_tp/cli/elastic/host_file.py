"""The file beside the checkpoints that names the rendezvous's host, and shows that it lives.

Each agent that reaches the host keeps touching the file. An agent that loses the host takes over
only once nobody does. If two hosts arise all the same, the one that the file does not name yields.
"""

from __future__ import annotations

import os
import socket
import threading
import time
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

from torch.distributed import TCPStore
from torch.distributed.elastic.rendezvous.utils import parse_rendezvous_endpoint

_C10D_PORT = 29400
_POLL_SECONDS = 0.2


def host_and_port(endpoint: str) -> tuple[str, int]:
    return parse_rendezvous_endpoint(endpoint, _C10D_PORT)


class HostFile:
    def __init__(self, folder: Path) -> None:
        self.path = folder / ".mindspeed_tp_rendezvous"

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

    def names_another(self, endpoint: str) -> bool:
        """Goes by the port, since nodes may spell one host differently. A new host draws one."""
        named = self.read()[0]
        return named is not None and host_and_port(named)[1] != host_and_port(endpoint)[1]

    def is_touched_within(self, seconds: float) -> bool:
        before, deadline = self.read(), time.monotonic() + seconds
        while self.read() == before and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        return self.read() != before


class Watch:
    """Touches the file while a host answers. Hangs up if that falls silent, or is replaced.

    Args:
        interval: The seconds between two questions to the host.
        silence: The seconds without an answer after which it counts as lost.
    """

    def __init__(self, file: HostFile, endpoint: str, interval: float, silence: float) -> None:
        self._file, self._endpoint = file, endpoint
        self._answered, self._stopped = threading.Event(), threading.Event()
        # There are two threads, so that a slow file system does not look like a silent host.
        threading.Thread(target=self._ask, args=[interval, silence], daemon=True).start()
        threading.Thread(target=self._listen, args=[silence], daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()

    def _ask(self, interval: float, silence: float) -> None:
        with suppress(RuntimeError):  # how stores fail
            # A connection of its own, since the handler's is busy while it waits for other nodes.
            store = TCPStore(*host_and_port(self._endpoint), timeout=timedelta(seconds=silence))
            while not self._stopped.is_set():
                store.check(["alive"])
                self._answered.set()
                time.sleep(interval)

    def _listen(self, silence: float) -> None:
        while self._answered.wait(silence):
            self._answered.clear()
            with suppress(OSError):
                if self._file.names_another(self._endpoint):
                    break
                os.utime(self._file.path)
        while not self._stopped.wait(_POLL_SECONDS):  # A store that is connecting tries again.
            _hang_up(host_and_port(self._endpoint)[1])


def _hang_up(port: int) -> None:
    """Ends this process's connections to a port, so that every call which waits on one raises.

    A `TCPStore` has no timeout for a host that has lost its power, and no way to close it.
    """
    for descriptor in os.listdir("/dev/fd"):
        with suppress(OSError):  # It is no socket, or not connected.
            connection = socket.socket(fileno=int(descriptor))
            try:
                if connection.getpeername()[1:2] == (port,):
                    connection.shutdown(socket.SHUT_RDWR)
            finally:
                connection.detach()
