"""Multi-latent attention: up-projections split by head, down-projections by single features."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from megatron.core.transformer.multi_latent_attention import MLASelfAttention
from torch import Tensor

from mindspeed_tp.collectives import functions, sequence
from mindspeed_tp_patches.engine.registry import Original, bind, patch
from mindspeed_tp_patches.policy import choice
from mindspeed_tp_patches.shards.attention_parts import build_by_head
from mindspeed_tp_patches.stand_ins import te_specs


@patch(
    "megatron.core.transformer.multi_latent_attention:MLASelfAttention.__init__",
    reason="It gives every rank the same number of heads, and needs TE's core attention.",
)
def build(original: Original, module: Any, *args: Any, **kwargs: Any) -> None:
    call = bind(original, module, *args, **kwargs)
    config, group = call.arguments["config"], choice.tp_group_of(call.arguments["pg_collection"])
    layout = choice.layout_of_part(config, group)
    if layout is None or group is None:
        return original(module, *args, **kwargs)
    te_specs.mend_te_imports()
    compresses_query = config.q_lora_rank is not None
    query = "linear_q_up_proj" if compresses_query else "linear_q_proj"
    for name in ("linear_kv_down_proj", *["linear_q_down_proj"] * compresses_query):
        choice.unaligned_class(call.arguments["submodules"], name, layout)
    linears = dict.fromkeys((query, "linear_kv_up_proj", "linear_proj"))
    build_by_head(original, call, MLASelfAttention, linears, layout, group)
    if group.size() == 1:
        return
    module.linear_kv_down_proj.register_forward_hook(partial(_whole, config.qk_pos_emb_head_dim))
    if compresses_query:
        module.linear_q_down_proj.register_forward_hook(partial(_whole, 0))
        for parameter in module.q_layernorm.parameters():
            # Megatron would sum these gradients for the norm's name, though each is complete.
            parameter.average_gradients_across_tp_domain = not config.sequence_parallel


def _whole(
    rotary_features: int, linear: Any, inputs: Any, outputs: tuple[Tensor, None]
) -> tuple[Tensor, None]:
    """All features of this rank's tokens, as TE's replicated down-projections give them.

    Megatron's own path for a split one loses the other ranks' gradients of the rotary key.
    """
    group, whole = linear.tp_group, linear.gather_tensor_parallel_output(outputs[0])
    if linear.sequence_parallel:
        return functions.scatter(whole, sequence.split_to_return(len(whole), group), group), None
    if rotary_features:
        latent, rotary = whole.split([whole.size(-1) - rotary_features, rotary_features], dim=-1)
        whole = torch.cat([latent, functions.sum_gradients(rotary, group)], dim=-1)
    return whole, None
