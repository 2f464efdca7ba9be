"""Buffers that all ranks of a group can read and write, where they run on one machine."""

from __future__ import annotations

import os
import uuid
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from mindspeed_tp.collectives.transfers import Pending
from mindspeed_tp.layout import Split

PROCESSES = Path("/proc")


class BufferPool:
    """The shared buffers of one group. All ranks make the same calls in the same order.

    A buffer that this rank has read may still be in use on a slower one. It is free once a
    collective that began later has finished, because every rank had read it by then.
    """

    def __init__(self) -> None:
        self._free: list[Tensor] = []
        self._read: list[Tensor] = []
        self._too_large = float("inf")

    def has_free(self, size: int) -> bool:
        """Whether `acquire` needs no collective of its own."""
        return any(len(buffer) >= size for buffer in self._free)

    def acquire(self, size: int, group: ProcessGroup) -> tuple[Tensor, Callable[[], None]] | None:
        """Returns `size` bytes and a function to release them, or None if they cannot be shared.

        Released bytes can still be read until the next `acquire`.
        """
        self._free.sort(key=len)
        index = next((i for i, buffer in enumerate(self._free) if len(buffer) >= size), None)
        if index is not None:
            buffer = self._free.pop(index)
        elif size >= self._too_large:
            return None
        else:
            del self._free[-1:]  # The new buffer replaces the largest one.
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


_pools: WeakKeyDictionary[ProcessGroup, BufferPool] = WeakKeyDictionary()


def pool_of(group: ProcessGroup) -> BufferPool:
    return _pools.get(group) or _pools.setdefault(group, BufferPool())


def checked_barrier(like: Tensor, split: Split, group: ProcessGroup) -> Pending:
    """A barrier that raises on all ranks unless they are about to share the same rows.

    gloo would notice messages of different sizes, but nothing notices that in shared memory.
    """
    row = like.shape[1:].numel() * like.element_size()
    ours = torch.tensor([[split.total, row, hash(split.sizes)]] * split.ranks, device="cpu")
    theirs = torch.empty_like(ours)

    def compare() -> Tensor:
        if not torch.equal(theirs, ours):
            _pools.pop(group, None)  # The ranks have taken different buffers, so all start afresh.
            rows, sizes, _ = theirs.t().tolist()
            raise ValueError(
                f"The tensor-parallel ranks disagree on what they exchange: by rank, {rows} rows "
                f"of {sizes} bytes, which this rank splits as {split.sizes}. Give all ranks of a "
                "tensor-parallel group the same microbatch."
            )
        return theirs

    return Pending([dist.all_to_all_single(theirs, ours, group=group, async_op=True)], compare)


def _map_on_all_ranks(size: int, group: ProcessGroup) -> Tensor | None:
    """Maps one anonymous file on all ranks, or on none. Even a crash leaves no file behind."""
    with ExitStack() as until_all_have_it:
        token, descriptor = uuid.uuid4().int >> 65, -1
        if group.rank() == 0:
            with suppress(OSError, AttributeError):  # Only Linux has these.
                created = os.memfd_create(_name(token))
                until_all_have_it.callback(os.close, created)
                os.posix_fallocate(created, 0, size)  # Fail now, and not with SIGBUS later.
                descriptor = created
        place = torch.tensor([os.getpid(), descriptor, token], device="cpu")
        dist.broadcast(place, dist.get_global_rank(group, 0), group)
        buffer = _map(size, *place.tolist())
        return buffer if _on_all_ranks(buffer is not None, group) else None


def _name(token: int) -> str:
    return f"mindspeed-tp-{token:x}"


def _map(size: int, process: int, descriptor: int, token: int) -> Tensor | None:
    """Maps the file that `process` has open. Returns None if that process is on another machine."""
    path = PROCESSES / str(process) / "fd" / str(descriptor)
    try:
        if _name(token) not in os.readlink(path) or not os.access(path, os.R_OK | os.W_OK):
            return None
    except OSError:
        return None
    with torch.inference_mode(False):  # Inference tensors could not be reused.
        return torch.from_file(str(path), True, size, dtype=torch.uint8)


def _on_all_ranks(condition: bool, group: ProcessGroup) -> bool:
    flag = torch.tensor([int(condition)], device="cpu")
    dist.all_reduce(flag, dist.ReduceOp.MIN, group)
    return bool(flag)
