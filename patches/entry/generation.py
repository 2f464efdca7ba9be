"""Generation with Megatron's static KV cache, which holds the K/V of a rank's own groups."""

from __future__ import annotations

from megatron.core.inference import utils
from megatron.core.inference.contexts import BaseInferenceContext
from megatron.core.models.gpt.gpt_model import GPTModel
from torch import Tensor

from mindspeed_tp.collectives import sequence
from mindspeed_tp.layers.state import decision_of
from mindspeed_tp.layout import Split
from mindspeed_tp_patches.engine import Call, patch
from mindspeed_tp_patches.entry import passes
from mindspeed_tp_patches.entry.models import GPT


@patch(f"{GPT}._postprocess", reason="It takes each rank's last row for the last token.")
def last_token(
    call: Call,
    model: GPTModel,
    hidden_states: Tensor,
    inference_context: BaseInferenceContext | None,
) -> object:
    group = passes.sequence_group(model)
    if not (group and model.post_process and _wants_last_token_only(model, inference_context)):
        return call()
    if decision_of(model):
        split: Split | None = sequence.split_of_local(hidden_states, group)
    else:
        split = sequence.uneven_split_of_local(hidden_states, group)
    if split is None:
        return call()
    holder = max(rank for rank, rows in enumerate(split.sizes) if rows)
    last = Split(tuple(int(rank == holder) for rank in range(split.ranks)))
    own = hidden_states[len(hidden_states) - last.sizes[model.pg_collection.tp.rank()] :]
    with sequence.recorded(last):
        return call(hidden_states=own)


def _wants_last_token_only(model: GPTModel, context: BaseInferenceContext | None) -> bool:
    mode = getattr(utils, "InferenceMode", None)
    if context is None or not (mode.is_active() if mode else not model.training):
        return False
    return getattr(context, "config", context).materialize_only_last_token_logits
