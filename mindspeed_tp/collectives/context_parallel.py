"""Context parallelism, in Megatron's load-balanced token order.

A sequence is split into two chunks per rank. Rank `r` has chunk `r` and the `r`-th from the end, so
that all ranks have the same causal work.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from mindspeed_tp.collectives import functions
from mindspeed_tp.layout import Split


def gather_by_rank(key: Tensor, value: Tensor, group: ProcessGroup) -> Tensor:
    """All-gathers `[tokens, ..., size]` keys and values into `[ranks, tokens, ..., 2 x size]`."""
    local, split = torch.cat([key, value], dim=-1), Split((len(key),) * group.size())
    whole = functions.gather(local, split, group, sum_gradients=True)
    return whole.unflatten(0, (group.size(), len(key)))


def in_token_order(by_rank: Tensor) -> Tensor:
    """Reorders `[ranks, tokens, ...]` into the sequence's own order, `[ranks x tokens, ...]`."""
    early, late = by_rank.unflatten(1, (2, by_rank.size(1) // 2)).unbind(1)
    return torch.cat([early, late.flip(0)]).flatten(0, 1)


def check_length(length: int, ranks: int) -> None:
    chunks = 2 * ranks
    if ranks > 1 and length % chunks:
        raise ValueError(
            f"Context parallelism on {ranks} ranks cuts a sequence into {chunks} equal chunks, but "
            f"this one has {length} tokens. Pad it to a multiple of {chunks}, such as "
            f"{length + -length % chunks}."
        )


def own_positions(length: int, group: ProcessGroup) -> tuple[range, ...]:
    """Returns the positions of this rank's two chunks in a sequence of `length` tokens."""
    check_length(length, group.size())
    chunks = 2 * group.size()
    size, rank = length // chunks, group.rank()
    return tuple(range(n * size, (n + 1) * size) for n in (rank, chunks - 1 - rank))
