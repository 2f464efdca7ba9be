"""Models note the length of each forward pass: layers cannot tell it from their own rows."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from megatron.core.tensor_parallel.layers import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer.transformer_block import TransformerBlock
from torch import Tensor

from mindspeed_tp import environment
from mindspeed_tp.collectives import sequence
from mindspeed_tp.collectives.scope import PassVariable, ScopedVariable
from mindspeed_tp.errors import UnsupportedError
from mindspeed_tp.layout import Split, refusals
from mindspeed_tp.ops.attention.masks import masks_read_once
from mindspeed_tp_patches.engine.registry import Original, bind, patch
from mindspeed_tp_patches.entry import generation
from mindspeed_tp_patches.entry.models import BERT, GPT, T5
from mindspeed_tp_patches.guards import agreement
from mindspeed_tp_patches.policy import choice

REASON = "Layers cannot tell the sequence's length from their own rows."
_LINEARS = ("linear_qkv", "linear_proj", "linear_fc1", "linear_fc2")
_LOCAL = (ColumnParallelLinear, RowParallelLinear)


class Encoded(NamedTuple):
    block: Any
    split: Split


#: The length of every microbatch, while a pipeline schedule with a fixed one runs.
scheduled_length: ScopedVariable[int] = ScopedVariable("scheduled_length")

#: The other sequence of a model that has two. The one on record is the decoder's.
encoder_sequence: PassVariable[Encoded] = PassVariable("encoder_sequence")


@patch(f"{T5}.forward", reason=REASON)
@patch(f"{BERT}.forward", reason=REASON)
@patch(f"{GPT}.forward", reason=REASON)
def forward(original: Original, model: Any, *args: Any, **kwargs: Any) -> Any:
    arguments = bind(original, model, *args, **kwargs).arguments
    layout = getattr(model, "unaligned_layout", None)
    agreement.check_model(model)
    split, encoded = None, None
    if model.config.sequence_parallel and (group := _group_of(model)) and group.size() > 1:
        if "encoder_input_ids" in arguments:
            split, encoded = _two_splits(model, arguments)
        else:
            split = _one_split(model, arguments)
    shards = layout and choice.describe(layout)
    for each in (split, encoded and encoded.split):
        if each and not each.even:
            shards = check_uneven_sequence(model, each)
    if shards:
        generation.check(model, arguments, shards)
    with sequence.recorded_sequence.set(split), encoder_sequence.set(encoded):
        return original(model, *args, **kwargs)


@patch(
    "megatron.core.transformer.transformer_block:TransformerBlock.forward",
    reason="Sizes and masks are read once for all its layers.",
)
def block_forward(original: Original, block: Any, *args: Any, **kwargs: Any) -> Any:
    with ExitStack() as scope:
        scope.enter_context(masks_read_once())
        if block.config.sequence_parallel:
            split = _split_on_record(block)
            if split is None:
                rows = bind(original, block, *args, **kwargs).arguments["hidden_states"]
                split = split_of_rows(block, rows if block.pre_process else block.input_tensor)
            scope.enter_context(sequence.recorded_sequence.set(split))
        return original(block, *args, **kwargs)


@patch(
    "megatron.core.models.common.embeddings.rotary_pos_embedding"
    ":RotaryEmbedding.get_rotary_seq_len",
    reason="It multiplies a rank's rows by the number of ranks.",
)
def rotary_length(original: Original, *args: Any, **kwargs: Any) -> int:
    arguments = bind(original, *args, **kwargs).arguments
    block, config = arguments["transformer"], arguments["transformer_config"]
    told = ("packed_seq_params", "inference_context", "inference_params")
    if not config.sequence_parallel or any(arguments.get(name) is not None for name in told):
        return original(*args, **kwargs)
    split, rows = _split_on_record(block), arguments["transformer_input"]
    if split is None and block is not None:  # The model has a forward method of its own.
        block = choice.inside_wrappers(block, TransformerBlock)
        split = split_of_rows(block, rows if block.input_tensor is None else block.input_tensor)
    elif split is None and (group := choice.tp_group(None)):
        split = sequence.uneven_split_of_local(rows, group)
    if isinstance(split, Split):
        split = None if split.even else split.total
    return original(*args, **kwargs) if split is None else split * config.context_parallel_size


def _split_on_record(block: Any) -> Split | int | None:
    encoded = encoder_sequence.get()
    if encoded and block is not None and encoded.block in block.modules():
        return encoded.split
    return sequence.recorded_sequence.get()


def _group_of(model: Any) -> Any:
    return choice.blocks_of(model).tp_group


def _split_of_length(model: Any, length: int) -> Split:
    return sequence.split_of_length(length, _group_of(model))


def _one_split(model: Any, arguments: dict[str, Any]) -> Split | None:
    group, scheduled = _group_of(model), scheduled_length.get()
    if not model.pre_process and scheduled:
        return _split_of_length(model, scheduled)
    rows = (
        arguments.get("decoder_input")
        if model.pre_process
        else choice.blocks_of(model).input_tensor
    )
    if rows is not None:
        # These come cut. Labels that divide spare a model of stock layers the exchange.
        labels = arguments.get("labels", arguments.get("lm_labels"))
        may_differ = labels is None or labels.size(-1) % group.size()
        if may_differ and not torch.cuda.is_current_stream_capturing():
            return sequence.split_of_local(rows, group)
        return split_of_rows(choice.blocks_of(model), rows)
    length = arguments["input_ids"].size(1)
    if scheduled and scheduled != length and (length % group.size() or scheduled % group.size()):
        raise ValueError(
            f"The pipeline schedule was told seq_length={scheduled}, but this microbatch has "
            f"{length} tokens. Pass the true length, or set variable_seq_lengths."
        )
    return _split_of_length(model, length)


def _two_splits(model: Any, arguments: dict[str, Any]) -> tuple[Split | None, Encoded | None]:
    """The decoder's and the encoder's."""
    states, ids = arguments["encoder_hidden_states"], arguments["decoder_input_ids"]
    if states is None:
        encoded = _split_of_length(model, arguments["encoder_input_ids"].size(1))
    else:
        encoded = sequence.split_of_local(states, _group_of(model))
    decoded = None if ids is None else _split_of_length(model, ids.size(1))
    return decoded, Encoded(choice.inside_wrappers(model.encoder, TransformerBlock), encoded)


def split_of_rows(module: Any, rows: Any) -> Split | None:
    """For rows that the caller has already split."""
    if not isinstance(rows, Tensor) or module.tp_group is None:
        return None
    if choice.describe_shards_in(module):
        return sequence.split_of_local(rows, module.tp_group)
    return sequence.uneven_split_of_local(rows, module.tp_group)


def check_uneven_sequence(model: Any, split: Split) -> str:
    """Raises unless the model can take `split`. Returns that in words."""
    shards = f"a sequence of {split.total} on {split.ranks} ranks"
    if getattr(model, "unaligned_layout", None):
        return shards
    refusals.check_config(model.config, shards)
    if getattr(model, "position_embedding_type", None) == "relative":
        raise refusals.refusal("encoder_options", shards, "relative positions")
    for name, module in model.named_modules():
        if name.endswith(_LINEARS) and not any(isinstance(m, _LOCAL) for m in module.modules()):
            raise UnsupportedError(
                f"{type(module).__name__} cannot take {shards}. Pad the sequence to a multiple of "
                f"the tensor-parallel size, or set {environment.FORCE}=1 to build the model from "
                "the unaligned layers."
            )
    return shards
