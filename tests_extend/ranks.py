"""Pools of real ranks that live across tests: starting one costs seconds, a job milliseconds."""

import atexit
import faulthandler
import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import time
import traceback
from contextlib import suppress
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from mindspeed_tp.backends import current_backend

TIMEOUT = 90
# How long the other ranks get to report once one has failed; they may be waiting for it.
GRACE = 1.5

inside_rank = False
_pools = {}


class RankFailure(AssertionError):
    pass


def run_on(world_size, function, *args, timeout=TIMEOUT, **kwargs):
    """Calls `function` on every rank of a default process group; returns the results by rank."""
    if world_size not in _pools:
        _pools[world_size] = _Pool(world_size)
    try:
        return _pools[world_size].run((function, args, kwargs), timeout)
    except pytest.skip.Exception:
        raise
    except BaseException:
        # Collectives may be half done, so these ranks are of no further use.
        _pools.pop(world_size).close(gracefully=False)
        raise


@atexit.register
def close_pools():
    while _pools:
        _pools.popitem()[1].close(gracefully=True)


class _Pool:
    def __init__(self, size):
        context = multiprocessing.get_context("forkserver")
        if current_backend().device == "cpu":  # an accelerator's runtime does not survive a fork
            context.set_forkserver_preload(["tests_extend.preload"])
        self.folder = tempfile.TemporaryDirectory()
        self.pipes, self.processes = [], []
        for rank in range(size):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(rank, size, self.folder.name, theirs))
            process.start()
            theirs.close()
            self.pipes.append(ours)
            self.processes.append(process)

    def run(self, job, timeout):
        message = (sys.path, pickle.dumps(job))
        for pipe in self.pipes:
            pipe.send(message)
        replies, deadline = {}, time.monotonic() + timeout
        while len(replies) < len(self.pipes) and (left := deadline - time.monotonic()) > 0:
            waiting = {pipe: rank for rank, pipe in enumerate(self.pipes) if rank not in replies}
            for pipe in wait(list(waiting), left):
                replies[waiting[pipe]] = reply = self._receive(waiting[pipe])
                if reply[0] == "failed":
                    deadline = min(deadline, time.monotonic() + GRACE)

        problems = [
            f"rank {r} failed:\n{text}" for r, (how, text) in replies.items() if how == "failed"
        ]
        problems += [self._stack(rank) for rank in range(len(self.pipes)) if rank not in replies]
        if problems:
            raise RankFailure("\n".join(problems))
        for how, reason in replies.values():
            if how == "skipped":
                pytest.skip(reason)
        return [replies[rank][1] for rank in range(len(self.pipes))]

    def _receive(self, rank):
        try:
            return pickle.loads(self.pipes[rank].recv_bytes())
        except (EOFError, ConnectionError):
            self.processes[rank].join(5)
            return "failed", f"it died with exit code {self.processes[rank].exitcode}"

    def _stack(self, rank):
        with suppress(ProcessLookupError):
            os.kill(self.processes[rank].pid, signal.SIGUSR1)
        time.sleep(0.2)
        file = Path(self.folder.name, f"stack{rank}")
        return (
            f"rank {rank} did not finish; it was at:\n{file.read_text() if file.exists() else ''}"
        )

    def close(self, gracefully):
        for pipe in self.pipes:
            pipe.close()
        for process in self.processes:
            process.join(10 if gracefully else 0)
            process.kill()
        self.folder.cleanup()


def _serve(rank, size, folder, pipe):
    global inside_rank
    inside_rank = True
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
    os.environ.update(WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size))
    import tests_extend.preload  # noqa: F401

    torch.set_num_threads(1)
    if hasattr(os, "SCHED_BATCH"):  # With few cores, gloo's threads otherwise spin on each other.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    torch.cuda.set_device(rank % torch.cuda.device_count())
    # Ranks that share a device can only talk over gloo.
    backend = current_backend().collectives if size <= torch.cuda.device_count() else "gloo"
    store, patience = f"file://{folder}/store", timedelta(seconds=TIMEOUT)
    with Path(folder, f"stack{rank}").open("w") as stack, suppress(EOFError):
        faulthandler.register(signal.SIGUSR1, stack, all_threads=False)
        dist.init_process_group(backend, store, patience, size, rank)
        while True:
            pipe.send_bytes(_attempt(*pipe.recv()))
    dist.destroy_process_group()


def _attempt(path, job):
    sys.path[:] = path
    environment = dict(os.environ)
    try:
        function, args, kwargs = pickle.loads(job)
        return pickle.dumps(("passed", function(*args, **kwargs)))
    except pytest.skip.Exception as skip:
        return pickle.dumps(("skipped", skip.msg))
    except BaseException:
        return pickle.dumps(("failed", traceback.format_exc()))
    finally:
        os.environ.clear()
        os.environ.update(environment)
