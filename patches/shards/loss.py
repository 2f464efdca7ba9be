"""Patches Megatron's cross entropy, which assumes equal shards of logits with no spare columns."""

from __future__ import annotations

import inspect
from functools import partial

from megatron.core import tensor_parallel
from megatron.core.models.common.language_module import language_module
from megatron.core.models.common.language_module.language_module import LanguageModule
from torch import Tensor
from torch.distributed import ProcessGroup

from mindspeed_tp.collectives import forward_context, functions, history
from mindspeed_tp.collectives.history import record_features, registry_of
from mindspeed_tp.collectives.sizes import sizes_on_device
from mindspeed_tp.layers.loss import megatron_cross_entropy, own_classes
from mindspeed_tp.layers.state import decision_of
from mindspeed_tp.layout.split_registry import FeatureSplit
from mindspeed_tp.ops.cross_entropy import LossOptions, token_losses
from mindspeed_tp.ops.logits import reset_spare_columns, with_spare_columns
from mindspeed_tp.ops.user_code import is_user_code
from mindspeed_tp_patches.engine import Call, never_compiled, patch
from mindspeed_tp_patches.policy import modules
from mindspeed_tp_patches.policy.model_state import model_state


@patch(
    "megatron.core.models.common.language_module.language_module"
    ":LanguageModule.compute_language_model_loss",
    reason="Its kernels take spare columns for classes, and count gathered logits once per rank.",
)
@never_compiled
def model_loss(
    call: Call, model: LanguageModule, labels: Tensor, logits: Tensor, return_argmax: bool = False
) -> object:
    if (group := modules.tp_group_of(model.pg_collection)) is None:
        return call()
    splits, width, rank = registry_of(group), logits.size(-1), group.rank()
    vocabulary = model_state(model).vocabulary
    is_gathered = group.size() > 1 and vocabulary and splits.are_gathered(width, rank, vocabulary)
    has_spare_columns = vocabulary and vocabulary.has_spare_columns
    suits_stock = not (is_gathered or has_spare_columns or splits.may_be_unequal(width))

    is_patched = any(map(is_user_code, (call.original, *_kernels_of(model))))
    if not is_patched and (decision_of(model) or not suits_stock):
        if is_gathered:
            options = LossOptions(None, width)
        else:
            options = LossOptions(group, splits.classes_in(width, rank, vocabulary))
        loss = token_losses(logits, labels.t(), options)[0].t().contiguous()
        return (loss, None) if return_argmax else loss

    if is_gathered:  # The user's code expects a shard.
        vocabulary = FeatureSplit.of_vocabulary(width, group.size())
        shard = functions.scatter(logits, vocabulary.split, group, dim=-1)
        record_features(vocabulary.split, group)
        logits = with_spare_columns(shard, vocabulary.widths[rank])
    else:
        logits = reset_spare_columns(logits, splits.classes_in(width, rank, vocabulary))
    with forward_context.changed(vocabulary=vocabulary, logits_are_stocks=suits_stock):
        return call(logits=logits)


def _kernels_of(model: LanguageModule) -> list[object]:
    """Returns the functions that Megatron's loss calls, any of which a user may have replaced."""
    plain = tensor_parallel.vocab_parallel_cross_entropy
    chosen = getattr(model, "vocab_parallel_cross_entropy", plain)
    if isinstance(chosen, partial) and "label_smoothing" not in chosen.keywords:
        chosen = chosen.func  # Megatron wraps TE's kernel in a `partial`.
    home = getattr(inspect.unwrap(plain), "__globals__", {})
    node = home.get("_VocabParallelCrossEntropy")
    return [
        plain,
        chosen,
        home.get("vocab_parallel_cross_entropy"),
        getattr(language_module, "fused_vocab_parallel_cross_entropy", None),
        *((node.forward, node.backward) if node else ()),
    ]


@patch(
    "megatron.core.ops.loss.fused_cross_entropy:fused_vocab_parallel_cross_entropy",
    "megatron.core.fusions.fused_cross_entropy:fused_vocab_parallel_cross_entropy",
    reason="It needs equally wide shards.",
)
@patch(
    "megatron.core.ops.loss.cross_entropy:vocab_parallel_cross_entropy",
    "megatron.core.tensor_parallel.cross_entropy:vocab_parallel_cross_entropy",
    reason="It needs equally wide shards, and smooths labels over one shard only.",
)
@never_compiled
def function_loss(
    call: Call,
    vocab_parallel_logits: Tensor,
    target: Tensor,
    tp_group: ProcessGroup | None = None,
    label_smoothing: float = 0.0,
) -> Tensor:
    logits, group = vocab_parallel_logits, modules.tp_group(tp_group)
    if group is None or group.size() == 1:
        return call()
    if label_smoothing:
        return megatron_cross_entropy(logits, target, group, label_smoothing)
    has_equal_layers_only = registry_of(group) and not history.in_process(group).has_uneven_features
    if has_equal_layers_only or forward_context.current().logits_are_stocks:
        return call()

    # Each target moves to where stock looks for it, which keeps stock's results exact.
    classes, rank = own_classes(logits, group), group.rank()
    logits = reset_spare_columns(with_spare_columns(logits, logits.size(-1) or 1), classes)
    column = target - sizes_on_device(logits[..., :classes], -1, group)[:rank].sum()
    moved = (column + rank * logits.size(-1)).where((column >= 0) & (column < classes), -1)
    with forward_context.changed(logits_are_stocks=True):
        return call(vocab_parallel_logits=logits, target=moved)
