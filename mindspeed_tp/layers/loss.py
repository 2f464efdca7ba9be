"""Cross entropy over a vocabulary whose shards may differ in width."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from mindspeed_tp.layers.indices import require_in_vocabulary
from mindspeed_tp.layers.sharded import tp_group_or_default

# Temporaries are this many elements, not a second copy of the logits. On a CPU they fit the cache.
_CPU_CHUNK = 1 << 17
_DEVICE_CHUNK = 1 << 26


def cross_entropy(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    group: ProcessGroup | None = None,
) -> Tensor:
    """`torch.nn.functional.cross_entropy` for logits whose last dimension is split over `group`.

    `target` and the class `weight` are whole, and alike on all ranks. Half-precision logits give a
    float32 loss. It takes two all-reduces forward and none backward, and leaves `logits` intact.
    """
    if reduction not in ("none", "mean", "sum"):
        raise ValueError(f"reduction is {reduction!r}; use 'none', 'mean' or 'sum'.")
    if not 0.0 <= label_smoothing <= 1.0:
        raise ValueError(f"label_smoothing is {label_smoothing}; use a value from 0 to 1.")
    options = _Options(tp_group_or_default(group), weight, smoothed=label_smoothing > 0)
    loss, spread, classes = _token_losses(logits, target, options)

    counted = target != ignore_index
    target = target.masked_fill(~counted, 0)
    require_in_vocabulary(target, classes, "Target")
    token_weight = counted if weight is None else weight[target] * counted
    loss = loss * token_weight
    if label_smoothing:
        loss = (1 - label_smoothing) * loss + label_smoothing * spread / classes
    loss = loss.masked_fill(~counted, 0)

    if reduction == "none":
        return loss
    return loss.sum() if reduction == "sum" else loss.sum() / token_weight.sum()


def megatron_cross_entropy(
    logits: Tensor,
    target: Tensor,
    group: ProcessGroup,
    label_smoothing: float = 0.0,
    *,
    overwrite_logits: bool = False,
) -> Tensor:
    """The per-token loss of Megatron's `vocab_parallel_cross_entropy` on one rank.

    As there, smoothing spreads over the other classes only, and a target outside the vocabulary
    is no error: scripts mask such tokens afterwards.
    """
    if not 0.0 <= label_smoothing < 1.0:
        raise ValueError(f"label_smoothing is {label_smoothing}; use a value from 0 to below 1.")
    options = _Options(group, smoothed=label_smoothing > 0, overwrite_logits=overwrite_logits)
    loss, spread, classes = _token_losses(logits, target, options)
    if not label_smoothing:
        return loss
    per_class = label_smoothing / (classes - 1)
    return (1 - per_class * classes) * loss + per_class * spread


@dataclass(frozen=True)
class _Options:
    group: ProcessGroup
    class_weight: Tensor | None = None
    smoothed: bool = False
    #: Whether the backward pass may write the gradient over the logits.
    overwrite_logits: bool = False


def _token_losses(
    logits: Tensor, target: Tensor, options: _Options
) -> tuple[Tensor, Tensor, Tensor]:
    """Per token, -log p(target) and the weighted sum of -log p(class); and the class count."""
    if logits.shape[:-1] != target.shape or target.is_floating_point():
        raise ValueError(
            f"Logits of shape {tuple(logits.shape)} need class indices of shape "
            f"{tuple(logits.shape[:-1])}, but the target is {target.dtype} of shape "
            f"{tuple(target.shape)}. The vocabulary is the last dimension."
        )
    matrix = logits.reshape(-1, logits.size(-1))
    loss, spread, classes = _TokenLosses.apply(matrix, target.reshape(-1).long(), options)
    return loss.view(target.shape), spread.view(target.shape), classes


def _chunks(logits: Tensor) -> list[slice]:
    elements = _CPU_CHUNK if logits.device.type == "cpu" else _DEVICE_CHUNK
    rows = max(1, elements // logits.size(1))
    return [slice(start, start + rows) for start in range(0, len(logits), rows)]


def _local_class_weight(options: _Options, start: Tensor, width: int, classes: Tensor) -> Tensor:
    weight = options.class_weight
    if weight is None:
        return classes.new_ones(width)
    message = f"weight has {len(weight)} entries; it needs one for each class of all shards"
    torch._assert_async(
        (classes if classes.device.type == "cuda" else classes.cpu()) == len(weight), message
    )
    return weight[start + torch.arange(width, device=weight.device)].to(classes.dtype)


class _TokenLosses(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, target: Tensor, options: _Options
    ) -> tuple[Tensor, Tensor, Tensor]:
        group, (tokens, width) = options.group, logits.shape
        dtype = torch.promote_types(logits.dtype, torch.float32)

        # The shards' widths ride along with the maxima, so they cost no collective of their own.
        maxima = logits.new_zeros(tokens + group.size(), dtype=dtype)
        peak, widths = maxima[:tokens], maxima[tokens:]
        peak.copy_(logits.amax(1))
        widths[group.rank()].fill_(width)
        dist.all_reduce(maxima, dist.ReduceOp.MAX, group)
        start, classes = widths[: group.rank()].sum().long(), widths.sum()

        column = target - start
        here = (column >= 0) & (column < width)
        column = (column * here)[:, None]
        class_weight = _local_class_weight(options, start, width, classes)
        total_weight = classes if options.class_weight is None else options.class_weight.sum()

        sums = logits.new_zeros((3 if options.smoothed else 2, tokens), dtype=dtype)
        sums[0] = (logits.gather(1, column)[:, 0] - peak).masked_fill_(~here, 0)
        for rows in _chunks(logits):
            shifted = logits[rows] - peak[rows, None]
            if options.smoothed:
                sums[2, rows] = (shifted * class_weight).sum(1)
            sums[1, rows] = shifted.exp_().sum(1)
        dist.all_reduce(sums, group=group)

        log_sum = sums[1].log()
        spread = total_weight * log_sum - sums[2] if options.smoothed else torch.zeros_like(peak)
        ctx.save_for_backward(logits, peak, sums[1], column, here, class_weight, total_weight)
        ctx.options = options
        ctx.mark_non_differentiable(classes)
        return log_sum - sums[0], spread, classes

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(
        ctx: Any, loss_grad: Tensor, spread_grad: Tensor, _: Tensor
    ) -> tuple[Tensor, None, None]:
        logits, peak, exp_sum, column, here, class_weight, total_weight = ctx.saved_tensors
        gradient = logits.detach() if ctx.options.overwrite_logits else torch.empty_like(logits)
        softmax_scale = ((loss_grad + total_weight * spread_grad) / exp_sum)[:, None]
        at_target = (-loss_grad * here)[:, None]
        for rows in _chunks(logits):
            chunk = (logits[rows] - peak[rows, None]).exp_().mul_(softmax_scale[rows])
            chunk.scatter_add_(1, column[rows], at_target[rows])
            if ctx.options.smoothed:
                chunk.addr_(spread_grad[rows], class_weight, alpha=-1)
            gradient[rows] = chunk
        return gradient, None, None
