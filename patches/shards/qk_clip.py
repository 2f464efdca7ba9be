"""Scales down the queries and keys of heads whose logits have grown too large."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from mindspeed_tp.layers.state import decision_of
from mindspeed_tp.layout import HeadLayout, refusals
from mindspeed_tp_patches.engine import Call, patch, versions
from mindspeed_tp_patches.policy import modules

TRANSFORMER = "megatron.core.transformer"
REASON = "It needs whole heads and KV groups on each rank."

#: For a weight, the part of it that the distributed optimizer has as its flat `main_param`.
_slices = WeakIdKeyDictionary()


@patch(
    f"{TRANSFORMER}.attention:SelfAttention.clip_qk", releases=versions.HAS_QK_CLIP, reason=REASON
)
def clip_groups(call: Call, attention: Any) -> None:
    if (found := _factors(attention)) is None:
        return call()
    config, (heads, of_heads) = attention.config, found
    factor = of_heads.view(-1, heads.heads_per_group).amin(1)
    size, queries, alpha = (
        heads.head_size,
        heads.heads_per_group * heads.head_size,
        config.qk_clip_alpha,
    )
    gates = queries * config.attention_output_gate
    sections = (queries, alpha), (gates, 0), (size, 1 - alpha), (size, 0)
    return _scale(attention.linear_qkv, factor, sections)


@patch(
    f"{TRANSFORMER}.multi_latent_attention:MLASelfAttention.clip_qk",
    releases=versions.HAS_QK_CLIP,
    part="MLA",
    reason=REASON,
)
def clip_latent_heads(call: Call, attention: Any) -> None:
    if (found := _factors(attention)) is None:
        return call()
    config, (_, factor) = attention.config, found
    plain, alpha = config.qk_head_dim, config.qk_clip_alpha
    query = attention.linear_q_up_proj if config.q_lora_rank else attention.linear_q_proj
    # All heads share the rotary key, so the rotary query takes the whole factor.
    _scale(query, factor, ((plain, alpha), (config.qk_pos_emb_head_dim, 1)))
    return _scale(attention.linear_kv_up_proj, factor, ((plain, 1 - alpha), (config.v_head_dim, 0)))


def _factors(attention: Any) -> tuple[HeadLayout, Tensor] | None:
    """Takes the recorded logits, and returns for all heads the factor that each one needs."""
    decision, core, config = decision_of(attention), attention.core_attention, attention.config
    if decision is None or not config.qk_clip or core.current_max_attn_logits is None:
        return None
    heads, group = decision.layout.attention, attention.pg_collection.tp
    own, core.current_max_attn_logits = core.current_max_attn_logits, None
    largest, run = own.new_zeros(heads.heads.total), heads.heads_by_rank[group.rank()]
    largest[run.start : run.stop] = own
    dist.all_reduce(largest, dist.ReduceOp.MAX, group)
    return heads, config.qk_clip_threshold / largest.clamp(min=config.qk_clip_threshold)


@torch.no_grad()
def _scale(linear: Any, factors: Tensor, sections: tuple[tuple[int, float], ...]) -> None:
    """Each factor covers a run of the weight's rows. Each section of a run takes a power of it."""
    powers = torch.cat([factors.new_full((rows,), power) for rows, power in sections])
    own = linear.shard_spec.shard((factors[:, None] ** powers).flatten())
    weight = linear.weight
    weight.mul_(own[:, None])
    if weight in _slices:
        weight.main_param.mul_(own.repeat_interleave(weight.size(1))[_slices[weight]])
    elif getattr(weight, "main_param", None) is not None:
        weight.main_param.mul_(own[:, None])


@patch(
    "megatron.core.optimizer.distrib_optimizer:DistributedOptimizer.__init__",
    releases=versions.HAS_QK_CLIP,
    reason="qk_clip must know which slice of a weight the float32 copy has.",
)
def record_slices(call: Call, optimizer: Any, model_chunks: list[Any]) -> None:
    call()
    if not (model_chunks[0].config.qk_clip and (reasons := modules.reasons_in(*model_chunks))):
        return
    if optimizer.config.use_precision_aware_optimizer:
        raise refusals.refusal("qk_clip", reasons)
    for weight in getattr(optimizer, "model_param_gbuf_map", ()):  # A rank may have none.
        if getattr(weight, "main_param", None) is not None:
            own = optimizer._get_model_param_range_map(weight)["param"]
            _slices[weight] = slice(own.start, own.end)
