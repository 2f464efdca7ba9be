"""Starts agents of `mindspeed-tp run --elastic`, each as a node of its own."""

import os
import shlex
import signal
import socket
import subprocess
import time
from contextlib import ExitStack, suppress

import psutil

from tests_extend.harness.programs import CLI, ROOT

#: Nodes notice each other's loss within 6 seconds.
QUICK = "--rdzv-conf=keep_alive_interval=2,last_call_timeout=1"


def check_by_files(folder):
    """Returns the option under which a device fails if `folder` has a file of its name."""
    folder.mkdir(exist_ok=True)
    return "--check-device", shlex.join(["sh", "-c", 'test ! -e "$0/$1"', str(folder)])


def static_nodes(count):
    """Returns torchrun's flags for each node, as Megatron's launch scripts write them."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"--master-addr=127.0.0.1 --master-port={probe.getsockname()[1]}"
    return [f"{address} --nnodes={count} --node-rank={n} {QUICK}".split() for n in range(count)]


class Node:
    def __init__(self, log, *words, **variables):
        self.log, self._family = log, set()
        variables = os.environ | {"MINDSPEED_TP_DEVICE": "cpu"} | variables
        with log.open("w") as file:
            self.process = subprocess.Popen(
                [*CLI, "run", "--elastic", *map(str, words)],
                cwd=ROOT,
                env=variables,
                stdout=file,
                stderr=subprocess.STDOUT,
            )

    @property
    def output(self):
        return self.log.read_text()

    def wait_for(self, text, times=1):
        deadline = time.monotonic() + 400
        while self.output.count(text) < times:
            is_over = self.process.poll() is not None and self.output.count(text) < times
            assert not is_over and time.monotonic() < deadline, self.output
            time.sleep(0.05)

    def finish(self, code=0):
        assert self.process.wait(600) == code, self.output
        return self.output

    def send(self, number):
        """Sends a signal to the agent and all its ranks at once."""
        with suppress(psutil.NoSuchProcess):
            agent = psutil.Process(self.process.pid)
            self._family |= {agent, *agent.children(recursive=True)}
        for process in self._family:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    def kill(self):
        if self.process.poll() is None:
            self.send(signal.SIGKILL)
            self.process.wait()


class Nodes(ExitStack):
    """Kills the nodes that are still running when its block ends."""

    def __init__(self, folder):
        super().__init__()
        self._folder, self._count = folder, 0

    def start(self, *words, **variables):
        self._count += 1
        node = Node(self._folder / f"node-{self._count}.log", *words, **variables)
        self.callback(node.kill)
        return node
