"""Patches what NeMo RL's Megatron workers call. Megatron-Bridge loads and exports their weights.

No patch may target a worker's method, since Ray copies those before the module's import has ended.
"""

from __future__ import annotations

import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor
from torch.nn import Module

from mindspeed_tp.layers import parameters
from mindspeed_tp.layout import refusals
from mindspeed_tp.layout.reasons import Reasons
from mindspeed_tp_patches.engine import Call, frameworks, patch
from mindspeed_tp_patches.policy import modules


@patch(
    "nemo_rl.distributed.model_utils:from_parallel_hidden_states_to_logprobs",
    reason="It takes all shards of the vocabulary and of the tokens to be equal.",
)
def fused_log_probs(
    call: Call,
    tensor_parallel_hidden_states: Tensor,
    output_weight_layer: Tensor,
    target: Tensor,
    tp_group: dist.ProcessGroup,
) -> Tensor:
    """Maps `[own tokens, batch, hidden]` and `[batch, tokens]` to `[batch, tokens - 1]`."""
    ranks, tokens = tp_group.size(), target.size(1)
    # Balanced shards that differ have no rank with the mean, so all ranks agree on this.
    if len(tensor_parallel_hidden_states) not in (tokens, tokens / ranks):
        raise refusals.refusal("fused_linear_tokens", Reasons.of_sequence(tokens, ranks))
    if (spec := parameters.uneven_spec_of(output_weight_layer)) is None:
        return call()
    if not all(spec.split.sizes):
        option = "use_linear_ce_fusion_loss"
        raise refusals.refusal("fused_log_probs", Reasons.of_shards(spec.split), option)
    return call(vocab_start_index=spec.own[0].start, vocab_end_index=spec.own[0].stop)


@patch(
    "nemo_rl.models.megatron.pipeline_parallel:broadcast_obj_from_pp_rank",
    reason="It raises if no stage has a weight, as with another rank's experts that do not divide.",
)
def from_any_stage(call: Call, obj: object) -> object:
    """Before a refit, NeMo RL sends each weight's size this way. It never reads those sizes."""
    if not frameworks.progress.has_unaligned_model:
        return call()
    group = parallel_state.get_pipeline_model_parallel_group()
    by_stage: list[object] = [None] * group.size()
    dist.all_gather_object(by_stage, obj, group=group)
    return next((each for each in by_stage if each is not None), None)


@patch(
    "nemo_rl.models.megatron.draft.utils:build_draft_model",
    reason="Refuses a draft model, whose weights and vocabulary it cuts into equal shards.",
)
def build_draft(call: Call, policy_model_chunk: Module) -> Module | None:
    if reasons := modules.reasons_in(policy_model_chunk):
        raise refusals.refusal("draft_model", reasons)
    return call()
