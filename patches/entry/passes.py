"""Hooks that enter the forward context when a model or block is called, and leave it afterwards.

They are hooks, and not patches of `forward`, because frameworks override that method.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, cast

import torch
from megatron.core.models.common.language_module.language_module import LanguageModule
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.transformer_block import TransformerBlock
from torch import Tensor
from torch.distributed import ProcessGroup

from mindspeed_tp.collectives import forward_context, history, sequence
from mindspeed_tp.collectives.forward_context import ForwardContext
from mindspeed_tp.layers.state import state_of
from mindspeed_tp.layout import Split, axes
from mindspeed_tp_patches.engine import Call, never_compiled, patch
from mindspeed_tp_patches.guards import agreement
from mindspeed_tp_patches.policy import decisions, modules, validation
from mindspeed_tp_patches.policy.model_state import model_state
from mindspeed_tp_patches.policy.unused import unused_by

BLOCK = "megatron.core.transformer.transformer_block:TransformerBlock"
INTERRUPTED = "After a KeyboardInterrupt, torch skips the hook that leaves the forward context."


def attach_to_model(model: LanguageModule) -> None:
    """Adds the hooks once: when the model is built, or at its first use if built unpatched."""
    if not (state := model_state(model)).has_hooks:
        state.has_hooks = True
        _attach(model, _enter_model)
        for block in model.modules():
            if isinstance(block, TransformerBlock):
                _attach_to_block(block)
                state_of(block).belongs_to_model = True


@patch(f"{BLOCK}.__init__", reason="Its layers need one decision and one forward context.")
def build_block(
    call: Call,
    block: TransformerBlock,
    config: TransformerConfig,
    spec: object,
    pg_collection: ProcessGroupCollection | None = None,
) -> None:
    is_in_a_model, decision, _ = decisions.construction.get()
    if not is_in_a_model and (group := modules.tp_group_of(pg_collection)) is not None:
        unused = unused_by(spec, config) | {axes.MTP}
        decision = decisions.decision_for(config, group.size(), unused=unused)
    with decisions.constructing(decision):
        call()
    _attach_to_block(block)


def _attach_to_block(block: TransformerBlock) -> None:
    if (state := state_of(block)).has_unaligned_layers is None:
        state.has_unaligned_layers = bool(modules.reasons_in(block))
        _attach(block, _enter_block)


def _attach(module: torch.nn.Module, enter: Callable[..., None]) -> None:
    module.register_forward_pre_hook(enter, with_kwargs=True)
    module.register_forward_hook(_leave, always_call=True)


def new_context(model: LanguageModule) -> ForwardContext:
    if not model_state(model).ranks_agree:
        agreement.check_model(model)
        model_state(model).ranks_agree = True
    # An earlier pipeline stage may have reported uneven rows.
    stages, group = getattr(model.pg_collection, "pp", None), sequence_group(model)
    if group is not None and stages is not None and history.in_process(stages).has_uneven_rows:
        history.in_process(group).has_uneven_rows = True
    return forward_context.new_for(model)


def sequence_group(model: LanguageModule) -> ProcessGroup | None:
    """Returns the TP group if sequence parallelism splits the model's sequence, or else None."""
    group = modules.tp_group_of(model.pg_collection) if model.config.sequence_parallel else None
    return group if group is not None and group.size() > 1 else None


@never_compiled
def _enter_model(model: LanguageModule, args: tuple, kwargs: dict[str, Any]) -> None:
    forward_context.enter(model, new_context(model))
    validation.validate_forward(model, None, kwargs.get("inference_context"))
    scheduled = model_state(model).scheduled_length
    if scheduled and not model.pre_process and (group := sequence_group(model)):
        sequence.split_of_length(scheduled, group)  # The previous stage used this split.


def _in_own_pass(block: TransformerBlock) -> bool:
    """Whether the block is part of a model and runs inside a model's forward pass."""
    return forward_context.current().model is not None and state_of(block).belongs_to_model


@never_compiled
def _enter_block(block: TransformerBlock, args: tuple, kwargs: dict[str, Any]) -> None:
    context = forward_context.current()
    if block.config.sequence_parallel:
        rows = kwargs.get("hidden_states", args[0] if args else None)
        split = split_for(block, rows if block.pre_process else block.input_tensor)
        in_own_pass = _in_own_pass(block)
        if in_own_pass and context.sequence is None:
            validation.validate_forward(context.model, split, kwargs.get("inference_context"))
        elif split is not None and not in_own_pass:
            validation.check_block(block, split)
        if split is not None and (not context.given_length or context.encoder):
            context = sequence.context_with(split)
    forward_context.enter(block, context._replace(cache={}) if context.cache is None else context)


_leave = never_compiled(forward_context.leave)


@patch(f"{BLOCK}.__call__", reason=INTERRUPTED)
@patch(
    "megatron.core.models.common.language_module.language_module:LanguageModule.__call__",
    reason=INTERRUPTED,
)
def leave_when_interrupted(call: Call, module: torch.nn.Module) -> object:
    with forward_context.within(forward_context.current()):
        if not call.target.is_inherited:
            return call()
        # A subclass may have another base, whose `__call__` comes next.
        next_in_line: Any = super(cast(Any, call.target.owner), module)
        return next_in_line.__call__(*call.args[1:], **call.kwargs)


def split_for(block: TransformerBlock, rows: object) -> Split | None:
    """Returns the split of the rows that enter `block`, or None if they can be taken as even.

    The patch of Megatron's `forward` records it (`lengths.py`). An overridden `forward` may change
    the rows after the embedding, so then the ranks exchange sizes, unless a schedule fixed them.
    """
    # Before 0.18, a hybrid's stack has no collection of groups.
    group = block.pg_collection.tp if hasattr(block, "pg_collection") else block.tp_group
    context = forward_context.current()
    if context.encoder and context.encoder.block is block:
        return context.encoder.sequence
    if group is None or group.size() == 1:
        return None
    if known := sequence.known_split(group):
        return known
    in_own_pass = _in_own_pass(block)
    splits = history.in_pass(group).sequence_splits
    if in_own_pass and not block.pre_process and len(splits) == 1:
        return next(iter(splits))
    if not isinstance(rows, Tensor):
        return None
    called_directly = not in_own_pass and history.in_process(group).has_uneven_rows
    if called_directly or state_of(block).has_unaligned_layers:
        return sequence.exchanged_split(rows, group)
    return sequence.uneven_split_of_local(rows, group)
