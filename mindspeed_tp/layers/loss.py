"""Cross entropy over a vocabulary whose shards may differ in width."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from mindspeed_tp.collectives.first_order import first_order
from mindspeed_tp.layers.sharded import tp_group_or_default
from mindspeed_tp.layout.cuts import Cut, cuts
from mindspeed_tp.ops.indices import require_in_vocabulary
from mindspeed_tp.ops.logits import are_whole, survey_entry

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
    group = tp_group_or_default(group)
    options = _Options(group, _spare_columns(logits, group), weight, smoothed=label_smoothing > 0)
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
    logits: Tensor, target: Tensor, group: ProcessGroup, label_smoothing: float
) -> Tensor:
    """The per-token loss of Megatron's `vocab_parallel_cross_entropy` on one rank.

    As there, smoothing spreads over the other classes only, and a target outside the vocabulary
    is no error: scripts mask such tokens afterwards.
    """
    if not 0.0 <= label_smoothing < 1.0:
        raise ValueError(f"label_smoothing is {label_smoothing}; use a value from 0 to below 1.")
    options = _Options(group, _spare_columns(logits, group), smoothed=True)
    loss, spread, classes = _token_losses(logits, target, options)
    per_class = label_smoothing / (classes - 1)
    return (1 - per_class * classes) * loss + per_class * spread


def model_cross_entropy(logits: Tensor, target: Tensor, group: ProcessGroup, cut: Cut) -> Tensor:
    """The per-token loss of a model, whose logits may also be gathered, and then trimmed."""
    padded = cut.padded and logits.size(-1) == cut.split.largest
    spare = cut.split.largest - cut.split.sizes[-1] if padded else 0
    return _token_losses(logits, target, _Options(group, spare, vocabulary=cut))[0]


def _spare_columns(logits: Tensor, group: ProcessGroup) -> int:
    true_shards = cuts.without_padding(logits.size(-1), group.rank(), group.size())
    return 0 if true_shards is None else true_shards.largest - true_shards.sizes[-1]


@dataclass(frozen=True)
class _Options:
    group: ProcessGroup
    #: How many columns at the end of the last rank's logits are no classes.
    spare: int
    class_weight: Tensor | None = None
    smoothed: bool = False
    #: The model's shards, if the logits may be whole instead.
    vocabulary: Cut | None = None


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


def _are_ours_alone(logits: Tensor) -> bool:
    """In a backward pass: whether no other tensor has their memory, and no later pass needs it."""
    storage = logits.untyped_storage()
    users = torch._C._storage_Use_Count(storage._cdata)  # `logits` and `storage` are two.
    again = torch._C._autograd._get_current_graph_task_keep_graph()
    return users == 2 and logits.is_contiguous() and not again


class _TokenLosses(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, target: Tensor, options: _Options
    ) -> tuple[Tensor, Tensor, Tensor]:
        group, (tokens, width) = options.group, logits.shape
        if group.rank() == group.size() - 1:
            width -= options.spare
        dtype = torch.promote_types(logits.dtype, torch.float32)

        # The survey of the shards rides along with the maxima, so it costs no collective.
        maxima = torch.cat([logits.amax(1).to(dtype), survey_entry(logits, group).flatten()])
        dist.all_reduce(maxima, dist.ReduceOp.MAX, group)
        peak, survey = maxima[:tokens], maxima[tokens:].view(group.size(), -1)
        whole = logits.new_zeros((), dtype=torch.bool)
        if options.vocabulary:
            whole = are_whole(survey, logits, target, options.vocabulary)
        start = survey[: group.rank(), 0].sum().long() * ~whole

        column = target - start
        here = (column >= 0) & (column < torch.where(whole, logits.size(1), width))
        column = (column * here)[:, None]
        # The last rank has no spare columns if they were cut off, or never added.
        classes = survey[:, 0].sum() - options.spare * (survey[-1, 0] == logits.size(1))
        class_weight = _local_class_weight(options, start, width, classes)
        total_weight = classes if options.class_weight is None else options.class_weight.sum()

        own = logits.new_zeros((3 if options.smoothed else 2, tokens), dtype=dtype)
        own[0] = (logits.gather(1, column)[:, 0] - peak).masked_fill_(~here, 0)
        for rows in _chunks(logits):
            shifted = logits[rows] - peak[rows, None]
            if options.smoothed:
                own[2, rows] = (shifted[:, :width] * class_weight).sum(1)
            own[1, rows] = _without_spare(shifted.exp_(), width, whole).sum(1)
        sums = own.clone()
        dist.all_reduce(sums, group=group)
        sums = torch.where(whole, own, sums)

        log_sum = sums[1].log()
        loss = log_sum - sums[0]
        spread = total_weight * log_sum - sums[2] if options.smoothed else torch.zeros_like(peak)
        # Detached, so that the caller's tensors on the same memory can be told from this one.
        # It is then `loss` that leads a second derivative to its refusal.
        ctx.save_for_backward(
            logits.detach(), peak, sums[1], column, here, whole, class_weight, total_weight, loss
        )
        ctx.width, ctx.smoothed = width, options.smoothed
        ctx.mark_non_differentiable(classes)
        return loss, spread, classes

    @staticmethod
    @first_order
    def backward(
        ctx: Any, saved: Any, loss_grad: Tensor, spread_grad: Tensor, _: Tensor
    ) -> tuple[Tensor, None, None]:
        logits, peak, exp_sum, column, here, whole, class_weight, total_weight, _ = saved
        gradient = logits if _are_ours_alone(logits) else torch.empty_like(logits)
        softmax_scale = ((loss_grad + total_weight * spread_grad) / exp_sum)[:, None]
        at_target, width = (-loss_grad * here)[:, None], ctx.width
        for rows in _chunks(logits):
            chunk = _without_spare((logits[rows] - peak[rows, None]).exp_(), width, whole)
            chunk.mul_(softmax_scale[rows]).scatter_add_(1, column[rows], at_target[rows])
            if ctx.smoothed:
                chunk[:, :width].addr_(spread_grad[rows], class_weight, alpha=-1)
            gradient[rows] = chunk
        return gradient, None, None


def _without_spare(exponentials: Tensor, width: int, whole: Tensor) -> Tensor:
    """Zeros the spare columns, which a soft cap may have lifted. Whole logits have none."""
    if width < exponentials.size(1):
        exponentials[:, width:].masked_fill_(~whole, 0)
    return exponentials
