"""Starts ranks on this machine, for the commands that bring their own."""

from __future__ import annotations

import os
import pickle
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from mindspeed_tp import environment
from mindspeed_tp.backends import current_backend

T = TypeVar("T")


def run_ranks(count: int, function: Callable[..., T], *args: Any) -> T:
    """Runs `function(*args)` on `count` ranks with the adaptor loaded; returns rank 0's result."""
    device = current_backend().device
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_rank, (count, device, Path(folder), function, args), count)
        return pickle.loads(Path(folder, "result").read_bytes())


def _rank(
    rank: int, count: int, device: str, folder: Path, function: Callable[..., Any], args: tuple
) -> None:
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(count))
    os.environ.update({"LOCAL_WORLD_SIZE": str(count), environment.DEVICE: device})
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "1")
    warnings.simplefilter("ignore")  # Megatron lists every optional package that is absent.
    import mindspeed_tp.megatron_adaptor  # noqa: F401

    torch.set_num_threads(max(1, torch.get_num_threads() // count))
    devices = torch.cuda.device_count()
    torch.cuda.set_device(rank % devices)
    # Ranks that share a device can only talk over gloo.
    backend = current_backend().collectives if count <= devices else "gloo"
    dist.init_process_group(backend, (folder / "store").as_uri(), rank=rank, world_size=count)
    result = function(*args)
    if rank == 0:
        (folder / "result").write_bytes(pickle.dumps(result))
    dist.barrier()
    dist.destroy_process_group()
