"""All-gather and reduce-scatter of uneven rows, with strategies for gloo, NCCL and HCCL."""

from __future__ import annotations

import importlib
import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from types import ModuleType
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from mindspeed_tp import environment
from mindspeed_tp.backends import backend_of
from mindspeed_tp.collectives.shared_memory import checked_barrier, pool_of
from mindspeed_tp.collectives.transfers import Pending, all_to_all, new_rows, unwrapped
from mindspeed_tp.errors import UnsupportedError
from mindspeed_tp.layout import Split

# torch 2.13 deprecates the older names.
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


def _keep_rows(tensor: Tensor, rows: int) -> Tensor:
    # Shrinking copies nothing and, unlike slicing, leaves a tensor that autograd lets users modify.
    return tensor.resize_(rows, *tensor.shape[1:])


class Strategy(ABC):
    """Asynchronous collectives along dimension 0. Every rank passes the same `split`."""

    @abstractmethod
    def gather(self, local: Tensor, split: Split, group: ProcessGroup) -> Pending:
        """All-gathers `[split.sizes[rank], ...]` into `[split.total, ...]`."""

    def peek(self, local: Tensor, split: Split, group: ProcessGroup) -> Pending:
        """Like `gather`, but the result is read-only and valid only until the next collective."""
        return self.gather(local, split, group)

    def reduce_scatter(self, whole: Tensor, split: Split, group: ProcessGroup) -> Pending:
        """Sums `[split.total or buffer_rows, ...]` over the ranks, and keeps this rank's rows."""
        rows = split.sizes[group.rank()]
        terms = all_to_all(whole, list(split.sizes), [rows] * split.ranks, group)
        return Pending(terms.works, lambda: terms.finish().unflatten(0, (split.ranks, rows)).sum(0))

    def buffer_rows(self, split: Split) -> int:
        """Returns the rows to allocate so that `reduce_scatter` need not copy its input."""
        return split.total


class Padded(Strategy):
    """Pads the shards to one size, and so gets every fast path of NCCL and HCCL."""

    def gather(self, local: Tensor, split: Split, group: ProcessGroup) -> Pending:
        padded = new_rows(local, split.largest * split.ranks)
        if len(local) < split.largest:
            local = torch.cat([local, new_rows(local, split.largest - len(local)).zero_()])
        work = _all_gather(padded, local.contiguous(), group, async_op=True)
        if self._padding_is_last(split):
            return Pending([work], lambda: _keep_rows(padded, split.total))
        return Pending([work], lambda: torch.cat(self._without_padding(padded, split)))

    def reduce_scatter(self, whole: Tensor, split: Split, group: ProcessGroup) -> Pending:
        padded = whole
        if len(whole) < split.largest * split.ranks:
            padded = new_rows(whole, split.largest * split.ranks)
            pieces = whole.split(list(split.sizes))
            for target, piece in zip(self._without_padding(padded, split), pieces, strict=True):
                target.copy_(piece)
        for rank, size in enumerate(split.sizes):
            if size < split.largest:  # Never read, but NCCL's check for NaNs would see it.
                padded[rank * split.largest + size : (rank + 1) * split.largest].zero_()
        local = new_rows(whole, split.largest)
        work = _reduce_scatter(local, padded.contiguous(), group=group, async_op=True)
        return Pending([work], lambda: _keep_rows(local, split.sizes[group.rank()]))

    def buffer_rows(self, split: Split) -> int:
        return split.largest * split.ranks if self._padding_is_last(split) else split.total

    @staticmethod
    def _padding_is_last(split: Split) -> bool:
        return all(
            size == 0 or start == rank * split.largest
            for rank, (start, size) in enumerate(zip(split.starts, split.sizes, strict=True))
        )

    @staticmethod
    def _without_padding(padded: Tensor, split: Split) -> list[Tensor]:
        return [padded.narrow(0, r * split.largest, size) for r, size in enumerate(split.sizes)]


class AllToAll(Strategy):
    """Uses `all_to_all_single` with split sizes, and so sends no padding."""

    def gather(self, local: Tensor, split: Split, group: ProcessGroup) -> Pending:
        copies = torch.cat([local] * split.ranks)
        return all_to_all(copies, [len(local)] * split.ranks, list(split.sizes), group)


class HcclUneven(Padded):
    """HCCL's own uneven collectives. torch_npu documents them for a single machine only."""

    def gather(self, local: Tensor, split: Split, group: ProcessGroup) -> Pending:
        native = self._native(local, split, group)
        if native is None:
            return super().gather(local, split, group)
        whole = new_rows(local, split.total)
        work = native.all_gather_into_tensor_uneven(
            whole, local.contiguous(), list(split.sizes), group=group, async_op=True
        )
        return Pending([work], lambda: whole)

    def reduce_scatter(self, whole: Tensor, split: Split, group: ProcessGroup) -> Pending:
        native = self._native(whole, split, group)
        if native is None:
            return super().reduce_scatter(whole, split, group)
        local = new_rows(whole, split.sizes[group.rank()])
        work = native.reduce_scatter_tensor_uneven(
            local, whole.contiguous(), list(split.sizes), group=group, async_op=True
        )
        return Pending([work], lambda: local)

    def buffer_rows(self, split: Split) -> int:
        return split.total

    @staticmethod
    def _native(tensor: Tensor, split: Split, group: ProcessGroup) -> ModuleType | None:
        """Returns `torch_npu.distributed`, or None to use `Padded` for equal or empty shards."""
        per_machine = int(os.environ.get("LOCAL_WORLD_SIZE", 0)) or torch.cuda.device_count() or 1
        machines = len({rank // per_machine for rank in dist.get_process_group_ranks(group)})
        if backend_of(tensor).collectives != "hccl" or machines > 1:
            raise UnsupportedError(
                f"{environment.COLLECTIVES}=hccl_uneven needs NPUs in one machine, but this group "
                f"is on {tensor.device.type} in {machines} machine(s). Unset it."
            )
        if split.even or 0 in split.sizes:
            return None
        return importlib.import_module("torch_npu").distributed


class Broadcast(Strategy):
    """Gathers with one broadcast per rank, straight into the result."""

    def gather(self, local: Tensor, split: Split, group: ProcessGroup) -> Pending:
        whole = new_rows(local, split.total)
        pieces = whole.split(list(split.sizes))
        pieces[group.rank()].copy_(local)
        works = [
            dist.broadcast(piece, dist.get_global_rank(group, rank), group, async_op=True)
            for rank, piece in enumerate(pieces)
            if len(piece)
        ]
        return Pending(works, lambda: whole)


class SharedMemory(Broadcast):
    """Passes rows through shared memory between CPU ranks. gloo carries only a barrier."""

    def peek(self, local: Tensor, split: Split, group: ProcessGroup) -> Pending:
        return self.gather(local, split, group, copy=False)

    def gather(
        self, local: Tensor, split: Split, group: ProcessGroup, copy: bool = True
    ) -> Pending:
        acquired = self._acquire(local, split.total, split, group)
        if acquired is None:
            return super().gather(local, split, group)
        whole, release = acquired
        whole.split(list(split.sizes))[group.rank()].copy_(local)

        def read() -> Tensor:
            release()
            return whole.clone() if copy else whole

        return Pending([checked_barrier(local, split, group)], read)

    def reduce_scatter(self, whole: Tensor, split: Split, group: ProcessGroup) -> Pending:
        return self.sum_in_place(lambda out, rows: out.copy_(whole[rows]), whole, split, group)

    def sum_in_place(
        self,
        write: Callable[[Tensor, slice], object],
        like: Tensor,
        split: Split,
        group: ProcessGroup,
    ) -> Pending:
        """Reduce-scatters without a copy: `write(out, rows)` computes those rows into `out`.

        This rank's own rows are computed last, while the barrier for the others is in flight.
        """
        peers, rank = split.ranks - 1, group.rank()
        acquired = self._acquire(like, peers * split.total, split, group)
        if acquired is None:
            whole = new_rows(like, split.total)
            write(whole, slice(None))
            return super().reduce_scatter(whole, split, group)
        buffer, release = acquired
        # A row has a term from each rank but its owner, in rank order.
        terms, own = buffer.unflatten(0, (peers, split.total)), split.rows(rank)
        for index, rows in ((rank - 1, slice(0, own.start)), (rank, slice(own.stop, split.total))):
            if rows.start < rows.stop:
                write(terms[index, rows], rows)
        barrier, local = checked_barrier(like, split, group), new_rows(like, len(own))
        write(local, slice(own.start, own.stop))

        def add_up() -> Tensor:
            release()
            others = terms[:, own.start : own.stop]
            return local.add_(others[0] if peers == 1 else others.sum(0))

        return Pending([barrier], add_up)

    @staticmethod
    def _acquire(
        like: Tensor, rows: int, split: Split, group: ProcessGroup
    ) -> tuple[Tensor, Callable[[], None]] | None:
        shape = torch.Size((rows, *like.shape[1:]))
        size = shape.numel() * like.element_size()
        if not like.is_cpu:
            return None
        pool = pool_of(group)
        if not (size and pool.has_free(size)):
            # Ranks that disagree on sizes would run different collectives next, so check first.
            checked_barrier(like, split, group).wait()
        acquired = pool.acquire(size, group) if size else None
        return None if acquired is None else (acquired[0].view(like.dtype).view(shape), acquired[1])


#: These use only calls that gloo, NCCL and HCCL all have.
STRATEGIES: dict[str, Strategy] = {
    "padded": Padded(),
    "all_to_all": AllToAll(),
    "broadcast": Broadcast(),
    "shared_memory": SharedMemory(),
}
ALL_STRATEGIES = STRATEGIES | {"hccl_uneven": HcclUneven()}


#: The strategy for each group and device type. The environment is read on its first use.
chosen: WeakKeyDictionary[ProcessGroup, dict[str, Strategy]] = WeakKeyDictionary()


def strategy_for(group: ProcessGroup, tensor: Tensor) -> Strategy:
    by_device, device = chosen.setdefault(group, {}), tensor.device.type
    if device not in by_device:
        # By the group's backend, not by the device: gloo can carry CUDA tensors.
        backends = dist.get_backend_config(unwrapped(group))
        usual = "shared_memory" if f"{device}:gloo" in backends else "padded"
        name = environment.choice(environment.COLLECTIVES, ALL_STRATEGIES)
        by_device[device] = ALL_STRATEGIES[name or usual]
    return by_device[device]
