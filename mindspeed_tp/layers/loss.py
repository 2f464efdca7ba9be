"""Cross entropy over a sharded vocabulary, as torch and Megatron each define it."""

from __future__ import annotations

from torch import Tensor
from torch.distributed import ProcessGroup

from mindspeed_tp.collectives import forward_context
from mindspeed_tp.collectives.history import registry_of
from mindspeed_tp.layers.sharded import tp_group_or_default
from mindspeed_tp.ops.cross_entropy import LossOptions, token_losses
from mindspeed_tp.ops.indices import require_in_vocabulary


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

    `logits` is `[..., own classes]` and stays intact. `target` is `[...]` and `weight` is `[all
    classes]`, both the same on all ranks. Half-precision logits give a float32 loss.
    """
    if reduction not in ("none", "mean", "sum"):
        raise ValueError(f"reduction is {reduction!r}; use 'none', 'mean' or 'sum'.")
    if not 0.0 <= label_smoothing <= 1.0:
        raise ValueError(f"label_smoothing is {label_smoothing}; use a value from 0 to 1.")
    group = tp_group_or_default(group)
    options = LossOptions(group, own_classes(logits, group), weight, smoothed=label_smoothing > 0)
    loss, spread, classes = token_losses(logits, target, options)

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
    """Returns the per-token loss that Megatron's `vocab_parallel_cross_entropy` gives at TP=1.

    As there, smoothing spreads over the other classes only, and a target outside the vocabulary is
    no error: scripts mask such tokens afterwards.
    """
    if not 0.0 <= label_smoothing < 1.0:
        raise ValueError(f"label_smoothing is {label_smoothing}; use a value from 0 to below 1.")
    options = LossOptions(group, own_classes(logits, group), smoothed=True)
    loss, spread, classes = token_losses(logits, target, options)
    per_class = label_smoothing / (classes - 1)
    return (1 - per_class * classes) * loss + per_class * spread


def own_classes(logits: Tensor, group: ProcessGroup) -> int:
    """Returns how many columns of this rank's `[..., width]` logits are classes, not padding."""
    vocabulary = forward_context.current().vocabulary
    return registry_of(group).classes_in(logits.size(-1), group.rank(), vocabulary)
