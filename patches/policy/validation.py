"""Validates a forward pass: the checks that depend on the inputs, and not only on the model."""

from __future__ import annotations

from megatron.core.inference.contexts import BaseInferenceContext
from megatron.core.models.common.language_module.language_module import LanguageModule
from megatron.core.models.gpt.gpt_model import GPTModel
from megatron.core.transformer.transformer_block import TransformerBlock

from mindspeed_tp.collectives import sequence
from mindspeed_tp.errors import UnsupportedError
from mindspeed_tp.layers.state import decision_of, state_of
from mindspeed_tp.layout import Split, refusals
from mindspeed_tp.layout.reasons import Reason, Reasons
from mindspeed_tp_patches.policy import decisions, specs
from mindspeed_tp_patches.policy.model_state import model_state

_LINEARS = ("linear_qkv", "linear_proj", "linear_fc1", "linear_fc2")


def validate_forward(
    model: LanguageModule, split: Split | None, context: BaseInferenceContext | None
) -> None:
    """Raises if the model cannot take this sequence split (None if unknown) or inference mode."""
    uneven = split if split and not split.even else None
    if split and (scheduled := model_state(model).scheduled_length):
        _require_scheduled_length(split, scheduled)
    if uneven:
        check_uneven_sequence(model, uneven)
    if context is not None:
        _check_generation(model, uneven, context)


def _require_scheduled_length(split: Split, scheduled: int) -> None:
    expected = sequence.split_among(scheduled, split.ranks)
    if scheduled != split.total and not (split.even and expected.even):
        raise ValueError(
            f"The pipeline schedule was told seq_length={scheduled}, but this microbatch has "
            f"{split.total} tokens. Pass the true length, or set variable_seq_lengths."
        )


def check_uneven_sequence(model: LanguageModule, split: Split) -> None:
    if state_of(model).has_validated_uneven_sequence:
        return
    reasons = Reasons.of_sequence(split.total, split.ranks)
    refusals.check_config(model.config, reasons)
    if not decision_of(model):
        _check_stock_layers(model, split, reasons)
    state_of(model).has_validated_uneven_sequence = True


def check_block(block: TransformerBlock, split: Split) -> None:
    """Raises if a block that no model has validated cannot take an uneven sequence."""
    if not (split.even or state_of(block).has_validated_uneven_sequence):
        refusals.check_config(block.config, Reasons.of_sequence(split.total, split.ranks))
        state_of(block).has_validated_uneven_sequence = True


def _check_stock_layers(model: LanguageModule, split: Split, reasons: Reasons) -> None:
    decisions.require_patches_for(decisions.shape_of(model.config, split.ranks))
    if getattr(model, "position_embedding_type", None) == "relative":
        raise refusals.refusal("encoder_options", reasons, "relative positions")
    for name, module in model.named_modules():
        is_foreign = name.endswith(_LINEARS) and not any(
            isinstance(part, specs.linear_classes()) for part in module.modules()
        )
        if is_foreign or specs.skips_its_linears(module):
            raise UnsupportedError(
                f"{type(module).__name__} cannot take a sequence of {split.total} on {split.ranks} "
                "ranks. Pad the sequence to a multiple of the tensor-parallel size, or make the "
                "spec from Megatron's own linears, the local ones or those for TE."
            )


def _check_generation(
    model: LanguageModule, uneven: Split | None, context: BaseInferenceContext
) -> None:
    config, decision = model.config, decision_of(model)
    reasons = decision.reasons.items if decision else ()
    if uneven:
        reasons = (*reasons, Reason.of_sequence(uneven.total))
    if reasons:
        refused = {
            "dynamic batching": not context.is_static_batching(),
            type(model).__name__: not isinstance(model, GPTModel),
            "context parallelism": config.context_parallel_size > 1,
            # The engines size their messages as the length over the TP size.
            "a sequence-parallel pipeline": (
                config.sequence_parallel and config.pipeline_model_parallel_size > 1
            ),
        }
        refusals.refuse_any(
            "inference", Reasons(reasons, config.tensor_model_parallel_size), refused
        )
