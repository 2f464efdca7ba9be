"""Megatron's cross entropy, which starts a rank's vocabulary at rank x its own width."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from mindspeed_tp.collectives.sizes import sizes_on_device
from mindspeed_tp.layers.loss import megatron_cross_entropy
from mindspeed_tp.layers.sharded import ShardedLayer

from . import choice
from .registry import Original, bind, patch


@patch(
    "megatron.core.models.common.language_module.language_module"
    ":LanguageModule.compute_language_model_loss",
    reason="Its kernels need equally wide shards, and count gathered logits once per rank.",
)
def model_loss(original: Original, model: Any, *args: Any, **kwargs: Any) -> Any:
    call = bind(original, model, *args, **kwargs)
    labels, logits = call.arguments["labels"], call.arguments["logits"]
    layer: Any = getattr(model, "output_layer", None)
    group, ours = getattr(layer, "tp_group", None), isinstance(layer, ShardedLayer)
    if (
        group is not None
        and group.size() > 1
        and logits.size(-1) == getattr(layer, "output_size", 0)
    ):
        sizes = list(layer.partition.split.sizes) if ours else logits.size(-1) // group.size()
        logits = call.arguments["logits"] = logits.split(sizes, -1)[group.rank()].contiguous()
    if group is None or not ours:
        with choice.features_are_even.set(True):
            return original(*call.args, **call.kwargs)
    # Stock overwrites float32 logits in its forward pass; these stay until the backward pass.
    overwrite = logits.dtype == torch.float32 or bool(choice.logits_are_private.get())
    loss = megatron_cross_entropy(logits, labels.t(), group, overwrite_logits=overwrite)
    loss = loss.t().contiguous()
    return (loss, None) if call.arguments.get("return_argmax") else loss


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
def function_loss(original: Original, *args: Any, **kwargs: Any) -> Tensor:
    call = bind(original, *args, **kwargs)
    logits, target = call.arguments["vocab_parallel_logits"], call.arguments["target"]
    group = choice.tp_group(call.arguments.get("tp_group"))
    if group is None or group.size() == 1:
        return original(*args, **kwargs)
    if smoothing := call.arguments.get("label_smoothing"):
        return megatron_cross_entropy(logits, target, group, smoothing)
    if not choice.features_are_even.get():
        # Moving the targets to where stock looks for them keeps its result on even shards exact.
        start = sizes_on_device(logits, -1, group)[: group.rank()].sum()
        call.arguments["target"] = target + (group.rank() * logits.size(-1) - start)
    return original(*call.args, **call.kwargs)
