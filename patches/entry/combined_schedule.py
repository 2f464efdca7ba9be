"""The combined 1F1B schedule, which runs the parts of each layer without calling the model."""

from __future__ import annotations

from collections.abc import Callable

from megatron.core.models.gpt.gpt_model import GPTModel
from megatron.core.transformer.moe.moe_layer import MoELayer
from torch import Tensor

from mindspeed_tp.collectives import forward_context
from mindspeed_tp.layout import refusals
from mindspeed_tp.layout.reasons import Reasons
from mindspeed_tp_patches.engine import Call, patch
from mindspeed_tp_patches.entry import lengths
from mindspeed_tp_patches.entry.models import GPT
from mindspeed_tp_patches.shards import dispatcher_options
from mindspeed_tp_patches.shards.mappings import uneven


@patch(f"{GPT}.build_schedule_plan", part="MoE", reason=lengths.REASON)
def build_plan(
    call: Call,
    model: GPTModel,
    input_ids: Tensor,
    decoder_input: Tensor | None,
    labels: Tensor | None,
) -> object:
    with lengths.pass_of(model, input_ids, decoder_input, labels, None):
        if split := uneven(forward_context.current().sequence):
            if 0 in split.sizes:
                reasons = Reasons.of_sequence(split.total, split.ranks)
                raise refusals.refusal("few_tokens", reasons)
            for layer in (each for each in model.modules() if isinstance(each, MoELayer)):
                dispatcher_options.allow_uneven_tokens(layer, split)
        return call()


@patch(
    "megatron.core.pipeline_parallel.utils:ScheduleNode.__init__",
    part="MoE",
    reason="It runs later, between the parts of another microbatch.",
)
def build_node(call: Call, _: object, forward_func: Callable[..., object]) -> None:
    call(forward_func=forward_context.bind_to_this_context(forward_func))
