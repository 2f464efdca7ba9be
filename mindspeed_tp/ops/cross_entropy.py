"""Per-token losses over a vocabulary whose shards may differ in width."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from mindspeed_tp.backends import backend_of
from mindspeed_tp.collectives.double_backward import no_double_backward


@dataclass(frozen=True)
class LossOptions:
    #: The group over which the vocabulary is split, or None if it is not.
    group: ProcessGroup | None
    #: How many of this rank's columns are classes. The rest are padding.
    own_classes: int
    class_weight: Tensor | None = None
    smoothed: bool = False


def token_losses(
    logits: Tensor, target: Tensor, options: LossOptions
) -> tuple[Tensor, Tensor, Tensor]:
    """Computes the cross entropy of `[..., own classes + padding]` logits for a `[...]` target.

    Returns -log p(target) and, for label smoothing, the weighted sum of -log p(class), both per
    token; and the number of classes on all ranks.
    """
    if logits.shape[:-1] != target.shape or target.is_floating_point():
        raise ValueError(
            f"Logits of shape {tuple(logits.shape)} need class indices of shape "
            f"{tuple(logits.shape[:-1])}, but the target is {target.dtype} of shape "
            f"{tuple(target.shape)}. The vocabulary is the last dimension."
        )
    matrix = logits.reshape(target.numel(), logits.size(-1))
    loss, smoothing, classes = _TokenLosses.apply(matrix, target.reshape(-1).long(), options)
    return loss.view(target.shape), smoothing.view(target.shape), classes


def _chunks(logits: Tensor) -> list[slice]:
    """Splits the rows into chunks, so that no temporary is a second copy of the logits."""
    rows = max(1, backend_of(logits).chunk // max(1, logits.size(1)))
    return [slice(start, start + rows) for start in range(0, len(logits), rows)]


def _local_class_weight(options: LossOptions, start: Tensor, width: int, classes: Tensor) -> Tensor:
    weight = options.class_weight
    if weight is None:
        return classes.new_ones(width)
    message = f"weight has {len(weight)} entries; it needs one for each class of all shards"
    count = classes if backend_of(classes).asserts_on_device else classes.cpu()
    torch._assert_async(count == len(weight), message)
    return weight[start + torch.arange(width, device=weight.device)].to(classes.dtype)


def _can_overwrite(logits: Tensor) -> bool:
    """Whether backward may overwrite the logits: no other tensor or later backward uses them."""
    if not hasattr(torch._C, "_storage_Use_Count"):  # Up to torch 2.7, only CUDA builds can tell.
        return False
    storage = logits.untyped_storage()
    users = torch._C._storage_Use_Count(storage._cdata)  # `logits` and `storage` are two.
    again = torch._C._autograd._get_current_graph_task_keep_graph()
    return users == 2 and logits.is_contiguous() and not again


class _TokenLosses(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, target: Tensor, options: LossOptions
    ) -> tuple[Tensor, Tensor, Tensor]:
        group, tokens, width = options.group, len(logits), options.own_classes
        rank, ranks = (0, 1) if group is None else (group.rank(), group.size())
        dtype = torch.promote_types(logits.dtype, torch.float32)

        # Append the ranks' class counts to the maxima, so that they need no collective.
        maxima = logits.new_full((tokens + ranks,), -torch.inf, dtype=dtype)
        maxima[tokens + rank].fill_(width)
        if width:
            maxima[:tokens] = logits[:, :width].amax(1)
        if group is not None:
            dist.all_reduce(maxima, dist.ReduceOp.MAX, group)
        peak, widths = maxima[:tokens], maxima[tokens:]
        start, classes = widths[:rank].sum().long(), widths.sum()

        column = target - start
        here = (column >= 0) & (column < width)
        column = (column * here)[:, None]
        class_weight = _local_class_weight(options, start, width, classes)
        total_weight = classes if options.class_weight is None else options.class_weight.sum()

        sums = logits.new_zeros((3 if options.smoothed else 2, tokens), dtype=dtype)
        if width:
            sums[0] = (logits.gather(1, column)[:, 0] - peak).masked_fill_(~here, 0)
        for rows in _chunks(logits):
            shifted = logits[rows, :width] - peak[rows, None]
            if options.smoothed:
                sums[2, rows] = (shifted * class_weight).sum(1)
            sums[1, rows] = shifted.exp_().sum(1)
        if group is not None:
            dist.all_reduce(sums, group=group)

        log_sum = sums[1].log()
        loss = log_sum - sums[0]
        smoothing = total_weight * log_sum - sums[2] if options.smoothed else torch.zeros_like(peak)
        # Save a detached alias, so that `_can_overwrite` can count the caller's references.
        # Save `loss` too: through it, a second derivative reaches `no_double_backward`'s error.
        ctx.save_for_backward(
            logits.detach(), peak, sums[1], column, here, class_weight, total_weight, loss
        )
        ctx.width, ctx.smoothed = width, options.smoothed
        ctx.mark_non_differentiable(classes)
        return loss, smoothing, classes

    @staticmethod
    @no_double_backward
    def backward(
        ctx: Any, saved: tuple, loss_grad: Tensor, smoothing_grad: Tensor, _: Tensor
    ) -> tuple[Tensor, None, None]:
        logits, peak, exp_sum, column, here, class_weight, total_weight, _ = saved
        gradient = logits if _can_overwrite(logits) else torch.empty_like(logits)
        softmax_scale = ((loss_grad + total_weight * smoothing_grad) / exp_sum)[:, None]
        at_target, width = (-loss_grad * here)[:, None], ctx.width
        for rows in _chunks(logits) if width else ():
            chunk = (logits[rows, :width] - peak[rows, None]).exp_()
            chunk.mul_(softmax_scale[rows]).scatter_add_(1, column[rows], at_target[rows])
            if ctx.smoothed:
                chunk.addr_(smoothing_grad[rows], class_weight, alpha=-1)
            gradient[rows, :width] = chunk
        gradient[:, width:].zero_()
        return gradient, None, None
