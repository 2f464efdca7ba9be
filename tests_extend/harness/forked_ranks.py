"""Runs a script as torchrun would, on new ranks that have already imported the adaptor.

Importing torch and Megatron takes a rank longer than the few steps of a test.
"""

import gc
import multiprocessing
import os
import runpy
import signal
import sys
import tempfile
import time
from contextlib import suppress
from multiprocessing.connection import wait
from pathlib import Path

import torch
import torch.distributed as dist

from mindspeed_tp.local_ranks.pool import fork_context
from tests_extend.harness import fork_server


def run_forked(ranks, command, code=0, timeout=300, **variables):
    """Returns all that the ranks printed. Like torchrun's, the code is 1 if any of them fails."""
    fork_server.start()
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    variables |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port)}
    variables |= {"TORCHELASTIC_USE_AGENT_STORE": "True", "TORCHELASTIC_RESTART_COUNT": "0"}
    variables |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(ranks))
    with tempfile.NamedTemporaryFile("r") as log:
        job = list(map(str, command)), variables, log.name
        processes = [fork_context().Process(target=_rank, args=(n, *job)) for n in range(ranks)]
        try:
            for process in processes:
                process.start()
            found = _first_failure(processes, time.monotonic() + timeout)
        finally:
            for process in filter(lambda each: each.pid, processes):
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
        output = log.read()
    assert found == code, output
    return output


def _first_failure(processes, deadline):
    waiting = {process.sentinel: process for process in processes}
    while waiting:
        if not (ended := wait(list(waiting), max(deadline - time.monotonic(), 0))):
            return "out of time"
        for process in map(waiting.pop, ended):
            process.join()
            if process.exitcode:
                return 1
    return 0


def _rank(rank, command, variables, log):
    os.setpgrp()
    os.environ.update(variables, RANK=str(rank), LOCAL_RANK=str(rank))
    file = os.open(log, os.O_WRONLY | os.O_APPEND)
    for stream in (sys.stdout, sys.stderr):
        os.dup2(file, stream.fileno())
        stream.reconfigure(line_buffering=True)
    gc.freeze()
    multiprocessing.set_start_method("fork", force=True)  # for the loader, as in a new process
    torch.set_num_threads(1)
    sys.argv = command
    sys.path.insert(0, str(Path(command[0]).parent))
    runpy.run_path(command[0], run_name="__main__")
