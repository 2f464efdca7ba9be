"""Megatron's cross entropy, which starts a rank's vocabulary at rank x its own width."""

from __future__ import annotations

import inspect
from functools import partial

import torch
import torch.distributed as dist
from megatron.core import tensor_parallel
from megatron.core.models.common.language_module import language_module
from megatron.core.models.common.language_module.language_module import LanguageModule
from torch import Tensor
from torch.distributed import ProcessGroup

from mindspeed_tp.backends import backend_of
from mindspeed_tp.collectives import forward_pass, functions
from mindspeed_tp.collectives.sizes import sizes_on_device
from mindspeed_tp.layers.loss import megatron_cross_entropy, model_cross_entropy
from mindspeed_tp.layout import Split
from mindspeed_tp.layout.cuts import Cut, cuts
from mindspeed_tp.ops.logits import are_whole, survey_entry, with_spare_columns
from mindspeed_tp.ops.user_code import is_users
from mindspeed_tp_patches.engine import Call, never_compiled, patch
from mindspeed_tp_patches.policy import modules


@patch(
    "megatron.core.models.common.language_module.language_module"
    ":LanguageModule.compute_language_model_loss",
    reason="Its kernels need equally wide shards, and count gathered logits once per rank.",
)
@never_compiled
def model_loss(
    call: Call, model: LanguageModule, labels: Tensor, logits: Tensor, return_argmax: bool = False
) -> object:
    group, cut = modules.tp_group_of(model.pg_collection), getattr(model, "vocabulary_cut", None)
    if group is None or cut is None:
        return call()
    patched = any(map(is_users, (call.original, *_kernels_of(model))))
    if modules.unaligned_decision(model) and not patched:
        loss = model_cross_entropy(logits, labels.t(), group, cut).t().contiguous()
        return (loss, None) if return_argmax else loss
    if group.size() == 1:
        return call()

    logits, start = _own_shard(logits, labels, group, cut)
    if patched:  # That code may read the labels. Megatron's functions will move them.
        return call(logits=logits)
    with forward_pass.changed(targets_are_moved=True):
        return call(logits=logits, labels=_moved(labels, start, logits, group))


def _kernels_of(model: LanguageModule) -> list[object]:
    """The functions under Megatron's loss, any of which a user may have replaced."""
    plain = tensor_parallel.vocab_parallel_cross_entropy
    chosen = getattr(model, "vocab_parallel_cross_entropy", plain)
    if isinstance(chosen, partial) and "label_smoothing" not in chosen.keywords:
        chosen = chosen.func  # Megatron binds options of TE's kernel so.
    home = getattr(inspect.unwrap(plain), "__globals__", {})
    node = home.get("_VocabParallelCrossEntropy")
    return [
        plain,
        chosen,
        home.get("vocab_parallel_cross_entropy"),
        getattr(language_module, "fused_vocab_parallel_cross_entropy", None),
        *((node.forward, node.backward) if node else ()),
    ]


def _own_shard(
    logits: Tensor, labels: Tensor, group: ProcessGroup, vocabulary: Cut
) -> tuple[Tensor, Tensor | int]:
    """This rank's part of logits that may be whole, and its first token."""
    survey, width = survey_entry(logits, group), logits.size(-1)
    dist.all_reduce(survey, group=group)
    whole = are_whole(survey, logits, labels, vocabulary)
    usual = width == vocabulary.width(group.rank())
    if backend_of(logits).asserts_on_device and (usual or torch.cuda.is_current_stream_capturing()):
        torch._assert_async(~whole, "These logits are gathered. Give the loss this rank's shard.")
    elif whole:
        split = Split.balanced(width, group.size())
        return functions.scatter(logits, split, group, dim=-1), split.starts[group.rank()]
    return logits, survey[: group.rank(), 0].sum().long()


def _moved(target: Tensor, start: Tensor | int, logits: Tensor, group: ProcessGroup) -> Tensor:
    """The targets where stock looks for them, which keeps its result on even shards exact."""
    return target + (group.rank() * logits.size(-1) - start)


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
    if group is None or group.size() == 1 or forward_pass.current().targets_are_moved:
        return call()
    if label_smoothing:
        return megatron_cross_entropy(logits, target, group, label_smoothing)
    width, last = logits.size(-1), group.size() - 1
    if group.rank() == last and (shards := cuts.without_padding(width, last, group.size())):
        # A soft cap may have lifted them.
        logits = with_spare_columns(logits[..., : shards.sizes[last]], width)
    start = sizes_on_device(logits, -1, group)[: group.rank()].sum()
    with forward_pass.changed(targets_are_moved=True):
        return call(vocab_parallel_logits=logits, target=_moved(target, start, logits, group))
