"""Slices a tensor into many parts, or joins many parts, in a single autograd node."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

#: A range for each leading dimension. None takes the whole dimension.
Region = tuple[range | None, ...]


def parts_of(tensor: Tensor, regions: Sequence[Region]) -> tuple[Tensor, ...]:
    """Returns a view of each region. Plain slices would each allocate a full-size gradient."""
    if len(regions) == 1 and _view(tensor.detach(), regions[0]).shape == tensor.shape:
        return (tensor,)
    return _Parts.apply(tensor, regions) if regions else ()


def rows_of(tensor: Tensor, ranges: Sequence[range]) -> tuple[Tensor, ...]:
    return parts_of(tensor, [(rows,) for rows in ranges])


def joined(shape: Sequence[int], parts: Sequence[tuple[Region, Tensor]], follows: Tensor) -> Tensor:
    """Joins parts that fill `shape`. The result has the dtype of `follows`, and depends on it."""
    regions, tensors = zip(*parts, strict=True)
    return _Joined.apply(shape, regions, follows, *tensors)


def zeros_from(shape: Sequence[int], *inputs: Tensor) -> Tensor:
    """Returns zeros that depend on `inputs` in the autograd graph, with zero gradients.

    A rank with nothing to compute thus still runs the collectives and the DDP hooks of the
    backward pass, for which the other ranks wait. The result has the dtype of the first input.
    """
    return _ZerosFrom.apply(shape, *inputs)


def _view(tensor: Tensor, region: Region) -> Tensor:
    index = (slice(None) if run is None else slice(run.start, run.stop) for run in region)
    return tensor[tuple(index)]


class _Parts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, regions: Sequence[Region]) -> tuple[Tensor, ...]:
        ctx.shape, ctx.regions = tensor.shape, regions
        return tuple(_view(tensor, region) for region in regions)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        total = gradients[0].new_zeros(ctx.shape)
        for region, gradient in zip(ctx.regions, gradients, strict=True):
            _view(total, region).add_(gradient)
        return total, None


class _Joined(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, shape: Sequence[int], regions: Sequence[Region], follows: Tensor, *parts: Tensor
    ) -> Tensor:
        # torch's recomputation stops after the last saved tensor, which must be here on all ranks.
        ctx.save_for_backward(follows)
        ctx.regions, whole = regions, follows.new_empty(shape)
        for region, part in zip(regions, parts, strict=True):
            _view(whole, region).copy_(part)
        return whole

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (follows,) = ctx.saved_tensors
        parts = (_view(gradient, region) for region in ctx.regions)
        return None, None, torch.zeros_like(follows), *parts


class _ZerosFrom(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, shape: Sequence[int], *inputs: Tensor) -> Tensor:
        # torch recomputes a part, with its collectives, only when a saved tensor is asked for.
        ctx.save_for_backward(*inputs)
        return inputs[0].new_zeros(shape)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return None, *map(torch.zeros_like, ctx.saved_tensors)
