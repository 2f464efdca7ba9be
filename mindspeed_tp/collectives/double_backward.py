"""Backward passes that work under `create_graph=True`, but cannot be differentiated again."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mindspeed_tp.errors import UnsupportedError


def no_double_backward(backward: Callable[..., Any]) -> Callable[..., Any]:
    """Decorates `backward(ctx, saved_tensors, *gradients)`, so that differentiating it raises.

    torch's `once_differentiable` follows only the incoming gradients, so a gradient penalty would
    silently lose what depends on the saved tensors.
    """

    def guarded(ctx: Any, *gradients: Tensor) -> Any:
        saved = ctx.saved_tensors
        if not torch.is_grad_enabled():
            return backward(ctx, saved, *gradients)
        return _Raising.apply(partial(backward, ctx, saved, *gradients), *saved, *gradients)

    return guarded


class _Raising(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, compute: Callable[[], Any], *depends_on: Tensor | None) -> Any:
        return compute()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> None:
        raise UnsupportedError(
            "Second derivatives are not supported with uneven shards. Stock's tensor-parallel "
            "layers raise nothing, but drop the terms that cross ranks. Use one rank for them, "
            "or finite differences of the gradient."
        )
