"""Differentiable collectives over shards of any size.

Along `dim`, a `whole` tensor has `split.total` entries and a `local` one `split.sizes[rank]`. Other
dimensions are the same on all ranks.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from mindspeed_tp.collectives.double_backward import no_double_backward
from mindspeed_tp.collectives.strategies import strategy_for
from mindspeed_tp.collectives.transfers import all_to_all
from mindspeed_tp.layout import Split

Step = Callable[..., Tensor]


def scatter(whole: Tensor, split: Split, group: ProcessGroup, dim: int = 0) -> Tensor:
    """Returns this rank's part of `whole`, which is the same on all ranks. Backward all-gathers."""
    _check_size(whole, dim, split.total, split)
    return _Collective.apply(whole, _take, _gather, split, group, dim)


def gather(
    local: Tensor, split: Split, group: ProcessGroup, dim: int = 0, *, sum_gradients: bool = False
) -> Tensor:
    """All-gathers `local` into the whole tensor. Backward takes this rank's part of the gradient.

    With `sum_gradients` it reduce-scatters instead, for ranks that use the result differently.
    """
    _check_size(local, dim, split.sizes[group.rank()], split)
    adjoint = _reduce_scatter if sum_gradients else _take
    return _Collective.apply(local, _gather, adjoint, split, group, dim)


def reduce_scatter(whole: Tensor, split: Split, group: ProcessGroup, dim: int = 0) -> Tensor:
    """Returns this rank's part of the sum of `whole` over the ranks. Backward all-gathers."""
    _check_size(whole, dim, split.total, split)
    return _Collective.apply(whole, _reduce_scatter, _gather, split, group, dim)


def exchange(rows: Tensor, to: list[int], source: list[int], group: ProcessGroup) -> Tensor:
    """All-to-all of `[sum(to), ...]` rows: `to[r]` go to rank `r`, `source[r]` come from it."""
    return _Collective.apply(rows, _send, _send_back, to, source, group)


def all_reduce(term: Tensor, group: ProcessGroup) -> Tensor:
    """Sums `term` over the ranks, in place. Backward passes the gradient on unchanged."""
    return _AllReduce.apply(term.contiguous(), group)


def sum_gradients(whole: Tensor, group: ProcessGroup) -> Tensor:
    """Returns `whole` unchanged. Backward sums its gradient over the ranks."""
    return _Collective.apply(whole, lambda same, _: same.view_as(same), _sum, group)


def _check_size(tensor: Tensor, dim: int, expected: int, split: Split) -> None:
    if tensor.size(dim) != expected:
        raise ValueError(
            f"Expected size {expected} in dimension {dim}, which is split as {split.sizes}, "
            f"but got a tensor of shape {tuple(tensor.shape)}."
        )


def _take(whole: Tensor, split: Split, group: ProcessGroup, dim: int) -> Tensor:
    rank = group.rank()
    local = whole.narrow(dim, split.starts[rank], split.sizes[rank])
    return local.clone(memory_format=torch.contiguous_format)


def _gather(local: Tensor, split: Split, group: ProcessGroup, dim: int) -> Tensor:
    if not split.total:  # as for experts that no token chose
        return local.clone()
    whole = strategy_for(group, local).gather(local.movedim(dim, 0), split, group).wait()
    return _rows_back_to(whole, dim)


def _reduce_scatter(whole: Tensor, split: Split, group: ProcessGroup, dim: int) -> Tensor:
    if not split.total:
        return whole.clone()
    local = strategy_for(group, whole).reduce_scatter(whole.movedim(dim, 0), split, group).wait()
    return _rows_back_to(local, dim)


def _rows_back_to(tensor: Tensor, dim: int) -> Tensor:
    if dim == 0:
        return tensor
    return tensor.movedim(0, dim).clone(memory_format=torch.contiguous_format)


def _send(rows: Tensor, to: list[int], source: list[int], group: ProcessGroup) -> Tensor:
    return all_to_all(rows, to, source, group).wait()


def _send_back(rows: Tensor, to: list[int], source: list[int], group: ProcessGroup) -> Tensor:
    return all_to_all(rows, source, to, group).wait()


def _sum(term: Tensor, group: ProcessGroup) -> Tensor:
    total = term.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=group)
    return total


class _Collective(torch.autograd.Function):
    """Runs `step(tensor, *arguments)` forward, and `adjoint(gradient, *arguments)` backward."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, step: Step, adjoint: Step, *arguments: object) -> Tensor:
        ctx.adjoint, ctx.arguments = adjoint, arguments
        return step(tensor, *arguments)

    @staticmethod
    @no_double_backward
    def backward(ctx: Any, _: object, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.adjoint(gradient, *ctx.arguments), None, None, *[None] * len(ctx.arguments)


class _AllReduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, term: Tensor, group: ProcessGroup) -> Tensor:
        ctx.mark_dirty(term)
        dist.all_reduce(term, group=group)
        return term

    @staticmethod
    @no_double_backward
    def backward(ctx: Any, _: object, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None
