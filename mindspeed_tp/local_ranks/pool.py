"""A pool of local ranks that is reused across jobs, since starting a rank takes seconds."""

from __future__ import annotations

import faulthandler
import gc
import importlib
import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import time
import traceback
import warnings
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from multiprocessing.context import ForkServerContext
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from mindspeed_tp import environment
from mindspeed_tp.backends import current_backend
from mindspeed_tp.errors import DeviceError
from mindspeed_tp.local_ranks import shared_gpu

T = TypeVar("T")

# How long the other ranks get to report once one has failed; they may be waiting for it.
_GRACE = 1.5


class RankFailure(RuntimeError):
    """Holds the traceback of each rank that failed, and the stack of each that was still busy."""


def fork_context() -> ForkServerContext:
    """Returns a fork-server context. On the CPU it preloads the adaptor and Megatron."""
    context = multiprocessing.get_context("forkserver")
    if current_backend().is_host:  # An accelerator's runtime does not survive a fork.
        context.set_forkserver_preload(["mindspeed_tp.local_ranks.preload"])
    return context


class RankPool:
    """`size` single-threaded processes, each with the adaptor, a device and the default group."""

    def __init__(self, size: int) -> None:
        _require_enough_npus(size)
        shared_gpu.backend()  # A mistyped value should stop this process, and not each rank.
        device = current_backend().device
        context = fork_context()
        self._folder = tempfile.TemporaryDirectory()
        self._pipes: list[Connection] = []
        self._processes = []
        for rank in range(size):
            ours, theirs = context.Pipe()
            arguments = (rank, size, device, Path(self._folder.name), theirs)
            self._processes.append(context.Process(target=_serve, args=arguments))
            self._processes[-1].start()
            self._pipes.append(ours)
            theirs.close()

    def run(self, function: Callable[..., T], *args: Any, timeout: float = 86400) -> list[T]:
        """Calls `function` on every rank and returns the results. A failure closes the pool."""
        message = (sys.path, pickle.dumps((function, args)))
        try:
            self._signal(signal.SIGCONT)
            for pipe in self._pipes:
                pipe.send(message)
            return self._collect(time.monotonic() + timeout)
        except BaseException:
            self.close(timeout=0)  # Collectives may be half done.
            raise

    def _collect(self, deadline: float) -> list[Any]:
        waiting: dict[Any, int] = {pipe: rank for rank, pipe in enumerate(self._pipes)}
        results, problems = {}, []
        while waiting and (left := deadline - time.monotonic()) > 0:
            for pipe in wait(list(waiting), left):
                rank = waiting.pop(pipe)
                results[rank], problem = self._receive(rank)
                if problem:
                    problems.append(f"rank {rank} failed:\n{problem}")
                    deadline = min(deadline, time.monotonic() + _GRACE)
        problems += map(self._stack, waiting.values())
        if problems:
            raise RankFailure("\n".join(problems))
        return [results[rank] for rank in sorted(results)]

    def _receive(self, rank: int) -> tuple[Any, str | None]:
        try:
            return pickle.loads(self._pipes[rank].recv_bytes())
        except (EOFError, ConnectionError):
            self._processes[rank].join(5)
            return None, f"it died with exit code {self._processes[rank].exitcode}"

    def _stack(self, rank: int) -> str:
        file, pid = Path(self._folder.name, f"stack{rank}"), self._processes[rank].pid
        if not file.exists() or pid is None:
            return f"rank {rank} did not finish starting"
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGUSR1)
        time.sleep(0.2)
        return f"rank {rank} did not finish; it was at:\n{file.read_text()}"

    def pause(self) -> None:
        """Suspends the ranks until the next job: an idle gloo group polls 100 times a second."""
        self._signal(signal.SIGSTOP)

    def _signal(self, number: int) -> None:
        """Sends a signal to each rank and its child processes."""
        for pid in filter(None, (process.pid for process in self._processes)):
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(pid, number)

    def close(self, timeout: float = 10) -> None:
        self._signal(signal.SIGCONT)
        for pipe in self._pipes:
            pipe.close()
        for process in self._processes:
            process.join(timeout)
            process.kill()
        self._signal(signal.SIGKILL)
        self._folder.cleanup()


def take_device(local_rank: int, local_ranks: int) -> str:
    """Selects this rank's device, and returns the backend for its process group."""
    _require_enough_npus(local_ranks)
    torch.cuda.set_device(local_rank % torch.cuda.device_count())
    return (
        shared_gpu.prepare(local_rank)
        if shares_a_gpu(local_ranks)
        else current_backend().collectives
    )


def shares_a_gpu(local_ranks: int) -> bool:
    return current_backend().device == "cuda" and local_ranks > torch.cuda.device_count()


def _require_enough_npus(ranks: int) -> None:
    if not current_backend().can_be_shared:
        devices = importlib.import_module("torch_npu").npu.device_count()
        if ranks > devices:
            raise DeviceError(f"{ranks} ranks cannot share {devices} NPUs. Use at most {devices}.")


def _serve(rank: int, size: int, device: str, folder: Path, pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The pool's owner ends the ranks.
    os.setpgrp()  # So that Megatron's checkpoint writers end with the rank.
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size))
    os.environ.update({"LOCAL_WORLD_SIZE": str(size), environment.DEVICE: device})
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "1")
    if device == "npu":  # HCCL's fixed ports allow one process on each NPU.
        for side in ("HOST", "NPU"):
            os.environ.setdefault(f"HCCL_{side}_SOCKET_PORT_RANGE", "auto")
    warnings.simplefilter("ignore")
    import mindspeed_tp.local_ranks.preload  # noqa: F401

    gc.freeze()  # Megatron often collects garbage, which would walk all imported objects.
    torch.set_num_threads(1)
    if sys.platform == "linux":  # With few cores, gloo's threads otherwise spin on each other.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    backend = take_device(rank, size)
    with (folder / f"stack{rank}").open("w") as stack, suppress(EOFError):
        faulthandler.register(signal.SIGUSR1, stack, all_threads=False)
        dist.init_process_group(backend, f"file://{folder}/store", rank=rank, world_size=size)
        while True:
            pipe.send_bytes(_run_job(*pipe.recv()))
    dist.destroy_process_group()


def _run_job(path: list[str], job: bytes) -> bytes:
    sys.path[:] = path
    try:
        function, args = pickle.loads(job)
        return pickle.dumps((function(*args), None))
    except BaseException:
        return pickle.dumps((None, traceback.format_exc()))
