"""Assembles whole heads from a linear layer's output, which is split by feature."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from mindspeed_tp.collectives.messages import Messages
from mindspeed_tp.layout import Split
from mindspeed_tp.layout.queries import overlap, shifted
from mindspeed_tp.ops.parts import parts_of


def assembled(
    own: Tensor, split: Split, needed_by: Callable[[int], Sequence[range]], group: ProcessGroup
) -> list[Tensor]:
    """Fetches the feature ranges `needed_by(rank)`, given each rank's `own` `[..., features]`."""
    rank, peers, leading = group.rank(), range(group.size()), own.shape[:-1]
    held = split.rows(rank)
    sent = [
        (peer, part) for peer in peers for run in needed_by(peer) if (part := overlap(run, held))
    ]
    regions = [(*[None] * len(leading), shifted(part, -held.start)) for _, part in sent]
    incoming = [
        [(p, (*leading, len(part))) for p in peers if (part := overlap(run, split.rows(p)))]
        for run in needed_by(rank)
    ]
    messages = Messages(group, [part for of_run in incoming for part in of_run])
    outgoing = zip((peer for peer, _ in sent), parts_of(own, regions), strict=True)
    arrived = iter(messages.receive(messages.send(list(outgoing), own))[1])
    return [torch.cat([next(arrived) for _ in of_run], dim=-1) for of_run in incoming]
