"""Collectives in flight, and the all-to-all that several of them are built on."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from mindspeed_tp.backends import backend_of


@dataclass
class Pending:
    """A collective in flight. `wait` blocks until it is done, and returns its result."""

    works: Sequence[dist.Work | Pending]
    finish: Callable[[], Tensor]

    def wait(self) -> Tensor:
        for work in self.works:
            work.wait()
        return self.finish()


def new_rows(like: Tensor, rows: int) -> Tensor:
    return like.new_empty((rows, *like.shape[1:]))


def all_to_all(outgoing: Tensor, to: list[int], source: list[int], group: ProcessGroup) -> Pending:
    """Starts to send `to[r]` rows to rank `r`, and to receive `source[r]` rows from it."""
    if 0 in (sum(to), sum(source)) and not backend_of(outgoing).sends_empty_tensors:
        return all_to_all_never_empty(outgoing, to, source, group)
    incoming = new_rows(outgoing, sum(source))
    work = dist.all_to_all_single(incoming, outgoing.contiguous(), source, to, group, async_op=True)
    return Pending([work], lambda: incoming)


def all_to_all_never_empty(
    outgoing: Tensor, to: list[int], source: list[int], group: ProcessGroup
) -> Pending:
    """Runs `all_to_all` with one extra element sent to self, since HCCL rejects empty tensors."""
    rank, row, flat = group.rank(), outgoing.shape[1:], outgoing.flatten()
    sent, received = ([rows * row.numel() for rows in counts] for counts in (to, source))
    before, skip = sum(sent[:rank]), sum(received[:rank])
    sent[rank] += 1
    received[rank] += 1
    padded = torch.cat([flat[:before], flat.new_zeros(1), flat[before:]])
    pending = all_to_all(padded, sent, received, group)

    def finish() -> Tensor:
        arrived, incoming = pending.finish(), new_rows(outgoing, sum(source))
        torch.cat([arrived[:skip], arrived[skip + 1 :]], out=incoming.view(-1))
        return incoming

    return Pending(pending.works, finish)


def unwrapped(group: ProcessGroup) -> ProcessGroup:
    """Returns the group that torch knows. slime wraps each one, to close and reopen it."""
    return getattr(group, "group", group)
