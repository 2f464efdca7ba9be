"""Records in the forward context how the sequence is split over the TP ranks.

Under sequence parallelism a layer cannot work that out: on 2 ranks, the first gets 7 rows of
both 13 and 14 tokens. The arguments of a model's `forward` have the true length.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from megatron.core.inference.contexts import BaseInferenceContext
from megatron.core.models.common.language_module.language_module import LanguageModule
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.transformer_block import TransformerBlock
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.nn import Module

from mindspeed_tp.collectives import forward_context, sequence
from mindspeed_tp.collectives.forward_context import Encoder
from mindspeed_tp.layers.state import decision_of
from mindspeed_tp.layout import Split
from mindspeed_tp_patches.engine import Call, patch
from mindspeed_tp_patches.entry import passes
from mindspeed_tp_patches.entry.models import BERT, GPT, T5
from mindspeed_tp_patches.policy import all_ranks, modules, validation
from mindspeed_tp_patches.policy.model_state import model_state

REASON = "Layers cannot tell the sequence's length from their own rows."


@patch(f"{BERT}.forward", reason=REASON, part="BERT")
@patch(f"{GPT}.forward", reason=REASON)
def one_sequence(
    call: Call,
    model: LanguageModule,
    input_ids: Tensor,
    inference_context: BaseInferenceContext | None,
    inference_params: BaseInferenceContext | None = None,
    decoder_input: Tensor | None = None,
    labels: Tensor | None = None,
    lm_labels: Tensor | None = None,
) -> object:
    targets = lm_labels if labels is None else labels
    with pass_of(model, input_ids, decoder_input, targets, inference_context or inference_params):
        return call()


@contextmanager
def pass_of(
    model: LanguageModule,
    input_ids: Tensor,
    decoder_input: Tensor | None,
    labels: Tensor | None,
    inference_context: BaseInferenceContext | None,
) -> Iterator[None]:
    """Enters the forward context of a pass over one sequence, with the sequence's split."""
    with _context_of(model):
        split, scheduled = None, model_state(model).scheduled_length
        if group := passes.sequence_group(model):
            rows = decoder_input if model.pre_process else _block_of(model).input_tensor
            if scheduled and not model.pre_process:
                split = sequence.split_of_length(scheduled, group)
            elif rows is None:
                split = sequence.split_of_length(input_ids.size(1), group)
            else:
                split = _split_of_given_rows(model, rows, input_ids, labels, group)
        validation.validate_forward(model, split, inference_context)
        with sequence.recorded(split):
            yield


@patch(f"{T5}.forward", reason=REASON, part="T5")
def two_sequences(
    call: Call,
    model: LanguageModule,
    encoder_input_ids: Tensor,
    decoder_input_ids: Tensor | None,
    encoder_hidden_states: Tensor | None,
    inference_context: BaseInferenceContext | None,
    inference_params: BaseInferenceContext | None = None,
) -> object:
    with _context_of(model):
        context, decoded, encoder = inference_context or inference_params, None, None
        if group := passes.sequence_group(model):
            if encoder_hidden_states is None:
                encoded = sequence.split_of_length(encoder_input_ids.size(1), group)
            else:
                encoded = sequence.split_of_local(encoder_hidden_states, group)
            validation.validate_forward(model, encoded, context)
            encoder = Encoder(_block_of(model), encoded)
            if decoder_input_ids is not None:
                decoded = sequence.split_of_length(decoder_input_ids.size(1), group)
        validation.validate_forward(model, decoded, context)
        with sequence.recorded(decoded), forward_context.changed(encoder=encoder):
            return call()


def _context_of(model: LanguageModule) -> AbstractContextManager[None]:
    """Enters the model's forward context, unless its hook has: `model.forward(...)` skips hooks."""
    if forward_context.current().model is model:
        return nullcontext()
    passes.attach_to_model(model)
    return forward_context.within(passes.new_context(model))


def _block_of(model: LanguageModule) -> TransformerBlock:
    """Returns the block that runs first: the encoder if there is one, or else the decoder."""
    return _unwrapped(getattr(model, "encoder", None) or model.decoder)


def _unwrapped(block: Module) -> TransformerBlock:
    return modules.first_in(block, TransformerBlock) or block


def _split_of_given_rows(
    model: LanguageModule,
    rows: Tensor,
    input_ids: Tensor | None,
    labels: Tensor | None,
    group: ProcessGroup,
) -> Split:
    """Returns the split of `rows`, this rank's part of a sequence that was split elsewhere.

    A model of stock's layers exchanges sizes only if something suggests that they are uneven.
    """
    even = Split((len(rows),) * group.size())
    if model.post_process and labels is not None:
        may_differ = labels.size(-1) != even.total
    else:
        has_odd_ids = (
            model.pre_process and input_ids is not None and input_ids.size(-1) % even.ranks
        )
        may_differ = (
            bool(has_odd_ids)
            or sequence.has_carried_uneven_rows(group)
            or _first_rows_differ(model, rows, group)
        )
    if may_differ or decision_of(model):
        return sequence.split_of_local(rows, group)
    return sequence.known_split(group) or even


def _first_rows_differ(model: LanguageModule, rows: Tensor, group: ProcessGroup) -> bool:
    """Compares the ranks' row counts through the key-value store, on the first call only."""
    if model_state(model).has_compared_rows:
        return False
    model_state(model).has_compared_rows = True
    return all_ranks.combine("rows", len(rows), all_ranks.differ, group)


@patch(
    "megatron.core.models.common.embeddings.rotary_pos_embedding"
    ":RotaryEmbedding.get_rotary_seq_len",
    reason="It multiplies a rank's rows by the number of ranks.",
)
def rotary_length(
    call: Call,
    embedding: Module,
    inference_context: BaseInferenceContext | None,
    transformer: Module | None,
    transformer_input: Tensor,
    transformer_config: TransformerConfig,
    packed_seq_params: object,
    inference_params: BaseInferenceContext | None = None,
) -> int:
    length_sources = inference_context, inference_params, packed_seq_params
    if not transformer_config.sequence_parallel or any(each is not None for each in length_sources):
        return call()
    split = None
    if transformer is not None:
        block = _unwrapped(transformer)
        rows = transformer_input if block.input_tensor is None else block.input_tensor
        split = passes.split_for(block, rows)
    elif group := modules.tp_group(None):
        split = sequence.known_split(group)
        split = split or sequence.uneven_split_of_local(transformer_input, group)
    if split is None or split.even:
        return call()
    return split.total * transformer_config.context_parallel_size
