"""Patches the pipeline schedules, which assume that each rank sends sequence / TP rows."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from types import SimpleNamespace
from typing import Any

from megatron.core.models.common.language_module.language_module import LanguageModule
from megatron.core.models.gpt.gpt_model import GPTModel
from megatron.core.utils import get_model_config
from torch import Tensor
from torch.nn import Module

from mindspeed_tp.backends import current_backend
from mindspeed_tp.collectives import history, sequence
from mindspeed_tp.errors import UnsupportedError
from mindspeed_tp.layout import Split, refusals
from mindspeed_tp.layout.reasons import Reasons
from mindspeed_tp_patches.engine import Call, patch
from mindspeed_tp_patches.entry import middle_stages, passes
from mindspeed_tp_patches.policy import validation
from mindspeed_tp_patches.policy.job import job
from mindspeed_tp_patches.policy.model_state import existing_state, model_state

SCHEDULES = "megatron.core.pipeline_parallel.schedules"
REASON = "It expects equally many rows on all ranks, and later stages cannot tell the length."


@patch(f"{SCHEDULES}:forward_backward_pipelining_with_interleaving", reason=REASON)
@patch(f"{SCHEDULES}:forward_backward_pipelining_without_interleaving", reason=REASON)
def schedule(
    call: Call, model: Module | list[Module], seq_length: int, decoder_seq_length: int | None = None
) -> object:
    chunks = model if isinstance(model, list) else [model]
    if not job.masks_have_documents:
        return _run(call, chunks, seq_length, decoder_seq_length)
    with middle_stages.with_documents(call, list(_models_in(chunks))) as call:
        return _run(call, chunks, seq_length, decoder_seq_length)


def _run(
    call: Call, chunks: list[Module], seq_length: int, decoder_seq_length: int | None
) -> object:
    config = get_model_config(chunks[0])
    # With variable lengths, stages tell each other their shapes and ranks exchange their sizes.
    if not config.sequence_parallel or config.variable_seq_lengths:
        return call()
    length = (decoder_seq_length or seq_length) // config.context_parallel_size
    split = sequence.split_among(length, config.tensor_model_parallel_size)
    models, changes = list(_models_in(chunks)), {}
    if not split.even:
        _check(models, split)
        rows = split.sizes[models[0].pg_collection.tp.rank()]
        name = "decoder_seq_length" if decoder_seq_length else "seq_length"
        changes[name] = rows * split.ranks * config.context_parallel_size  # a nominal length
    for each in models:
        model_state(each).scheduled_length = length
    try:
        return call(**changes)
    finally:
        for each in models:
            model_state(each).scheduled_length = None


def _models_in(wrappers: Iterable[Module]) -> Iterator[LanguageModule]:
    for module in wrappers:
        if isinstance(module, GPTModel) or ((state := existing_state(module)) and state.has_hooks):
            passes.attach_to_model(module)
            yield module
        else:
            yield from _models_in(module.children())


def _check(models: list[LanguageModule], split: Split) -> None:
    """Refuses an unsupported sequence before the schedule starts, so all stages raise together."""
    if 0 in split.sizes and not current_backend().sends_empty_tensors:
        raise UnsupportedError(
            f"On Ascend a pipeline needs a token for each of {split.ranks} tensor-parallel ranks, "
            f"but has {split.total}. Pad the sequence, or turn sequence parallelism off."
        )
    if not models:
        raise refusals.refusal(
            "own_models", Reasons.of_sequence(split.total, split.ranks), "a pipeline"
        )
    for model in models:
        validation.check_uneven_sequence(model, split)


@patch(
    "megatron.core.pipeline_parallel.p2p_communication:P2PCommunicator._communicate_shapes",
    reason="The next stage cannot tell from its own rows whether the ranks have equally many.",
)
def report_uneven_rows(
    call: Call, communicator: Any, tensor_send_next: Tensor | None
) -> tuple[list[int], list[int]]:
    """Tells the next stage of uneven rows by negating the hidden size, with no extra message."""
    changes = {}
    if tensor_send_next is not None and any(h.has_uneven_rows for h in history.histories.values()):
        *leading, hidden = tensor_send_next.shape
        changes["tensor_send_next"] = SimpleNamespace(size=lambda: (*leading, -hidden))
    shapes = call(**changes)
    if any(shape[-1] < 0 for shape in shapes):
        history.in_process(communicator.pp_group).has_uneven_rows = True
    from_previous, from_next = ([abs(size) for size in shape] for shape in shapes)
    return from_previous, from_next
