"""Buffers that all ranks of a group can read and write, where they run on one machine."""

from __future__ import annotations

import os
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

FOLDER = Path("/dev/shm")


class Arena:
    """Lends buffers to a group's collectives. All ranks make the same calls in the same order.

    A buffer that this rank has read may still be in use on a slower one. It is free once a
    collective that began later has finished, because every rank had read it by then.
    """

    def __init__(self) -> None:
        self._free: list[Tensor] = []
        self._read: list[Tensor] = []
        self._too_large = float("inf")

    def lend(self, size: int, group: ProcessGroup) -> tuple[Tensor, Callable[[], None]] | None:
        """`size` bytes, and what to call once they are read. None if ranks cannot share them."""
        self._free.sort(key=len)
        index = next((i for i, buffer in enumerate(self._free) if len(buffer) >= size), None)
        if index is not None:
            buffer = self._free.pop(index)
        elif size >= self._too_large:
            return None
        else:
            del self._free[-1:]  # outgrown
            mapped = _map_on_all_ranks(size + size // 8, group)
            if mapped is None:
                self._too_large = size
                return None
            buffer = mapped
        read_before, self._read = self._read, []

        def release() -> None:
            self._free += read_before
            self._read.append(buffer)

        return buffer[:size], release


_arenas: WeakKeyDictionary[ProcessGroup, Arena] = WeakKeyDictionary()


def arena_of(group: ProcessGroup) -> Arena:
    return _arenas.get(group) or _arenas.setdefault(group, Arena())


def _map_on_all_ranks(size: int, group: ProcessGroup) -> Tensor | None:
    first = group.rank() == 0
    token = torch.tensor(list(uuid.uuid4().bytes), dtype=torch.uint8, device="cpu")
    dist.broadcast(token, dist.get_global_rank(group, 0), group)
    path = FOLDER / f"mindspeed-tp-{bytes(token.tolist()).hex()}"
    try:
        if not _on_all_ranks(not first or _reserve(path, size), group):
            return None
        # A rank on another machine does not see the file. Inference tensors could not be reused.
        with torch.inference_mode(False):
            seen = os.access(path, os.R_OK | os.W_OK)
            buffer = torch.from_file(str(path), True, size, dtype=torch.uint8) if seen else None
        return buffer if _on_all_ranks(seen, group) else None
    finally:
        if first:
            with suppress(OSError):
                path.unlink()


def _reserve(path: Path, size: int) -> bool:
    """Takes the pages now: in a full /dev/shm, touching them later would kill the process."""
    try:
        with open(os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600), "rb") as file:
            os.posix_fallocate(file.fileno(), 0, size)
    except (OSError, AttributeError):  # macOS has no posix_fallocate.
        return False
    return True


def _on_all_ranks(condition: bool, group: ProcessGroup) -> bool:
    flag = torch.tensor([int(condition)], device="cpu")
    dist.all_reduce(flag, dist.ReduceOp.MIN, group)
    return bool(flag)
