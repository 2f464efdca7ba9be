"""Whole models: they choose their layers when built, and note the length of each forward pass."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

import torch
from megatron.core.tensor_parallel.layers import ColumnParallelLinear, RowParallelLinear
from torch import Tensor

from mindspeed_tp import environment, support
from mindspeed_tp.collectives import sequence
from mindspeed_tp.errors import UnsupportedError
from mindspeed_tp.layers.masks import masks_read_once
from mindspeed_tp.layout import Split
from mindspeed_tp.scope import ScopedVariable

from . import choice, extras, fallbacks
from .registry import Original, bind, patch

GPT = "megatron.core.models.gpt.gpt_model:GPTModel"

#: The length of every microbatch, while a pipeline schedule with a fixed one runs.
scheduled_length: ScopedVariable[int] = ScopedVariable("scheduled_length")

_LINEARS = ("linear_qkv", "linear_proj", "linear_fc1", "linear_fc2")


@patch(f"{GPT}.__init__", reason="The layers are chosen once, for the whole model.")
def build(original: Original, model: Any, *args: Any, **kwargs: Any) -> None:
    call = bind(original, model, *args, **kwargs)
    config, spec = call.arguments["config"], call.arguments["transformer_layer_spec"]
    group = choice.tp_group_of(call.arguments["pg_collection"])
    preferred = choice.flags.prefer_unaligned
    if preferred is None:
        preferred = fallbacks.lacks_te(spec)
    if fallbacks.lacks_te(spec) and (config.fp8 or config.fp4):
        raise UnsupportedError("FP8 and FP4 need Transformer Engine. Install it, or turn them off.")
    layout = choice.choose_layout(config, group, call.arguments["vocab_size"], preferred)
    if layout and call.arguments.get("logit_dtype") not in (None, config.params_dtype):
        raise support.refusal("logit_dtype", choice.describe(layout))
    call.arguments["transformer_layer_spec"] = fallbacks.without_te(spec, layout is not None)
    extras.adjust_config(config)
    with choice.under_construction.set(layout):
        original(*call.args, **call.kwargs)
    model.unaligned_layout = layout
    extras.add_to(model)
    fallbacks.report()


@patch(f"{GPT}.forward", reason="Layers cannot tell the sequence's length from their own rows.")
def forward(original: Original, model: Any, *args: Any, **kwargs: Any) -> Any:
    arguments = bind(original, model, *args, **kwargs).arguments
    layout = getattr(model, "unaligned_layout", None)
    split = _sequence_split(model, arguments)
    shards = layout and choice.describe(layout)
    if not layout and split and not split.even:
        shards = check_uneven_sequence(model, split)
    if shards and (arguments["inference_context"] or arguments.get("inference_params")):
        raise support.refusal("inference", shards)
    hooked = model.post_process and model.output_layer._forward_hooks
    with (
        sequence.recorded_sequence.set(split),
        choice.features_are_even.set(layout is None),
        choice.logits_are_private.set(not hooked and not arguments.get("output_processor")),
    ):
        return original(model, *args, **kwargs)


@patch(
    "megatron.core.transformer.transformer_block:TransformerBlock.forward",
    reason="Sizes and masks are read once for all its layers.",
)
def block_forward(original: Original, block: Any, *args: Any, **kwargs: Any) -> Any:
    with ExitStack() as scope:
        scope.enter_context(masks_read_once())
        if block.config.sequence_parallel and sequence.recorded_sequence.get() is None:
            rows = bind(original, block, *args, **kwargs).arguments["hidden_states"]
            split = _split_of_rows(block, rows if block.pre_process else block.input_tensor)
            scope.enter_context(sequence.recorded_sequence.set(split))
        return original(block, *args, **kwargs)


@patch(
    "megatron.core.models.common.embeddings.rotary_pos_embedding"
    ":RotaryEmbedding.get_rotary_seq_len",
    reason="It multiplies a rank's rows by the number of ranks.",
)
def rotary_length(original: Original, *args: Any, **kwargs: Any) -> int:
    arguments = bind(original, *args, **kwargs).arguments
    block, split = arguments["transformer"], sequence.recorded_sequence.get()
    packed = arguments["packed_seq_params"] is not None
    if packed or not arguments["transformer_config"].sequence_parallel or block is None:
        return original(*args, **kwargs)
    if not isinstance(split, Split):  # The model has a forward method of its own.
        rows = arguments["transformer_input"] if block.input_tensor is None else block.input_tensor
        split = _split_of_rows(block, rows)
    return split.total if split and not split.even else original(*args, **kwargs)


def _sequence_split(model: Any, arguments: dict[str, Any]) -> Split | None:
    group = model.tp_group
    if not model.config.sequence_parallel or group is None or group.size() == 1:
        return None
    if not model.pre_process and (length := scheduled_length.get()):
        with sequence.sequence_length(length):
            return sequence.recorded_split(group)
    rows = arguments["decoder_input"] if model.pre_process else model.decoder.input_tensor
    if rows is not None:
        # These come cut. Labels that divide spare a model of stock layers the exchange.
        labels = arguments["labels"]
        may_differ = labels is None or labels.size(-1) % group.size()
        if may_differ and not torch.cuda.is_current_stream_capturing():
            return sequence.split_of_local(rows, group)
        return _split_of_rows(model, rows)
    length, scheduled = arguments["input_ids"].size(1), scheduled_length.get()
    if scheduled and scheduled != length and (length % group.size() or scheduled % group.size()):
        raise ValueError(
            f"The pipeline schedule was told seq_length={scheduled}, but this microbatch has "
            f"{length} tokens. Pass the true length, or set variable_seq_lengths."
        )
    with sequence.sequence_length(length):
        return sequence.recorded_split(group)


def _split_of_rows(module: Any, rows: Any) -> Split | None:
    """For rows that the caller has already split."""
    if not isinstance(rows, Tensor) or module.tp_group is None:
        return None
    if choice.describe_shards_in(module):
        return sequence.split_of_local(rows, module.tp_group)
    return sequence.uneven_split_of_local(rows, module.tp_group)


def check_uneven_sequence(model: Any, split: Split) -> str:
    """Raises unless a model of stock's layers can take `split`. Returns that in words."""
    shards = f"a sequence of {split.total} on {split.ranks} ranks"
    support.check_config(model.config, shards)
    for name, module in model.named_modules():
        if name.endswith(_LINEARS) and not isinstance(
            module, (ColumnParallelLinear, RowParallelLinear)
        ):
            raise UnsupportedError(
                f"{type(module).__name__} cannot take {shards}. Pad the sequence to a multiple of "
                f"the tensor-parallel size, or set {environment.FORCE}=1 to build the model from "
                "the unaligned layers."
            )
    return shards
