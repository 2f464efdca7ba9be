"""Keeps stock's convention for logits: equally wide on all ranks, starting at rank x width.

A rank with fewer tokens of the vocabulary gets spare columns, which have no probability.
"""

from __future__ import annotations

import operator
from typing import Any

import torch
from megatron.core.models.common.language_module.language_module import LanguageModule
from megatron.core.parallel_state import get_tensor_model_parallel_group
from megatron.core.transformer.transformer_block import TransformerBlock
from torch import Tensor

from mindspeed_tp.collectives import forward_context
from mindspeed_tp.collectives.history import registry_of
from mindspeed_tp.layers import parameters
from mindspeed_tp.layers.shard_spec import rows
from mindspeed_tp.layers.sharded import ShardedLayer
from mindspeed_tp.layers.state import state_of
from mindspeed_tp.layout import refusals
from mindspeed_tp.layout.split_registry import FeatureSplit, SplitRegistry
from mindspeed_tp.ops.logits import reset_spare_columns, with_spare_columns
from mindspeed_tp_patches.engine import Call, patch
from mindspeed_tp_patches.formats import weights
from mindspeed_tp_patches.policy import modules
from mindspeed_tp_patches.policy.model_state import model_state

UTILITY = "megatron.core.tensor_parallel.utils:VocabUtility"
WithBias = tuple[Tensor, Tensor | None]


def register(model: LanguageModule, tokens: int) -> None:
    """Records a new model's vocabulary for its group, and gives its logits their spare columns."""
    if (group := modules.tp_group_of(model.pg_collection)) is None:
        return
    vocabulary = FeatureSplit.of_vocabulary(tokens, group.size())
    if (state := model_state(model)).vocabulary is None:
        state.vocabulary = vocabulary
        registry_of(group).record(vocabulary)
        weights.add_version_hooks(model, vocabulary.split)
    layer = getattr(model, "output_layer", None)
    if vocabulary.has_spare_columns and layer is not None and not state_of(layer).logits_width:
        state_of(layer).logits_width = vocabulary.widths[0]
        layer.register_forward_hook(_pad, with_kwargs=True)
        layer.register_forward_hook(_reset_after_other_hooks)
        layer.register_forward_pre_hook(_move_reset_to_the_end)


def _pad(layer: Any, args: tuple, kwargs: dict, outputs: WithBias) -> WithBias:
    """Adds the spare columns, unless the arguments say that the logits are gathered."""
    gathers = kwargs.get("runtime_gather_output", args[2] if len(args) > 2 else None)
    if layer.gather_output if gathers is None else gathers:
        return outputs
    return with_spare_columns(outputs[0], state_of(layer).logits_width or 0), outputs[1]


def _reset_after_other_hooks(layer: Any, args: tuple, outputs: WithBias) -> WithBias:
    if len(layer._forward_hooks) == 2 or outputs[0].size(-1) != state_of(layer).logits_width:
        return outputs
    return reset_spare_columns(outputs[0], layer.output_size_per_partition), outputs[1]


def _move_reset_to_the_end(layer: Any, args: tuple) -> None:
    hooks = layer._forward_hooks
    hooks.move_to_end(next(key for key in hooks if hooks[key] is _reset_after_other_hooks))


@patch(
    "megatron.core.models.common.language_module.language_module"
    ":LanguageModule.setup_embeddings_and_output_layer",
    reason="A model of the user's own has built its vocabulary's layers directly.",
)
def finish_own_model(call: Call, model: LanguageModule) -> None:
    """Reshards and registers the vocabulary of a user's model, at the end of its constructor."""
    vocabulary = model_state(model).vocabulary
    if model_state(model).has_decided and not vocabulary:
        return call()  # GPT, BERT and T5 are built with the right split.
    if not modules.first_in(model, TransformerBlock) and (reasons := modules.reasons_in(model)):
        raise refusals.refusal("other_models", reasons, type(model).__name__)
    embedding = getattr(getattr(model, "embedding", None), "word_embeddings", None)
    output = getattr(model, "output_layer", None)
    last = parameters.weight_spec(output if model.post_process else embedding)
    if last and last.dim == 0:
        tokens = last.split.total
        if vocabulary and vocabulary.split.total != tokens:
            return call()  # This head has other classes, and keeps its own split.
        split = FeatureSplit.of_vocabulary(tokens, last.group.size()).split
        for layer in (embedding, output):
            if isinstance(layer, ShardedLayer) and layer.shard_spec.split.total == tokens:
                layer.reshard(rows(split))
        register(model, tokens)
    return call()


@patch(
    f"{UTILITY}.vocab_range_from_per_partition_vocab_size",
    reason="A weight's rows, or the logits of a layer that was built directly, begin elsewhere.",
)
def range_of_width(
    call: Call, per_partition_vocab_size: int, rank: int, world_size: int
) -> tuple[int, int]:
    start = _first_token(operator.index(per_partition_vocab_size), rank, world_size)
    return start, start + per_partition_vocab_size


@patch(f"{UTILITY}.vocab_range_from_global_vocab_size", reason="It needs a size that divides.")
def range_of_size(
    call: Call, global_vocab_size: int, rank: int, world_size: int
) -> tuple[int, int]:
    return _tokens(operator.index(global_vocab_size), rank, world_size)


@torch.compiler.assume_constant_result
def _first_token(width: int, rank: int, ranks: int) -> int:
    if forward_context.current().logits_are_stocks:
        return rank * width
    return _default_registry(ranks).first_token(width, rank)


@torch.compiler.assume_constant_result
def _tokens(size: int, rank: int, ranks: int) -> tuple[int, int]:
    registry = _default_registry(ranks) if size % ranks else SplitRegistry()
    tokens = registry.of_vocabulary(size, ranks).rows(rank)
    return tokens.start, tokens.stop


def _default_registry(ranks: int) -> SplitRegistry:
    """Returns the splits recorded for Megatron's default TP group: these calls name no group."""
    group = get_tensor_model_parallel_group(check_initialized=False)
    return registry_of(group) if group is not None and group.size() == ranks else SplitRegistry()
