"""Multi-latent attention: up-projections split by head, down-projections by single features."""

from __future__ import annotations

from functools import partial

import torch
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.attention import Attention
from torch import Tensor

from mindspeed_tp.collectives import functions, sequence
from mindspeed_tp.layers.linear import UnalignedColumnParallelLinear
from mindspeed_tp.layout import Partition
from mindspeed_tp_patches.engine import Call, patch
from mindspeed_tp_patches.policy import decisions, modules, specs
from mindspeed_tp_patches.shards.attention_parts import build_by_head


@patch(
    "megatron.core.transformer.multi_latent_attention:MLASelfAttention.__init__",
    part="MLA",
    reason="It gives every rank the same number of heads, and needs TE's core attention.",
)
def build_latent_attention(
    call: Call,
    module: Attention,
    config: TransformerConfig,
    submodules: object,
    pg_collection: ProcessGroupCollection | None,
) -> None:
    decision = decisions.decision_of_attention(config, modules.tp_group_of(pg_collection))
    if decision is None or (latent := decision.layout.latent) is None:
        return call()
    # Stock builds the down-projections by their class, which finds their splits in the layout.
    specs.unaligned_class(submodules, "linear_kv_down_proj", decision.cause)
    if latent.query_down:
        specs.unaligned_class(submodules, "linear_q_down_proj", decision.cause)
    linears = {
        "linear_q_up_proj" if latent.query_down else "linear_q_proj": Partition.of(latent.query),
        "linear_kv_up_proj": Partition.of(latent.key_value),
        # Stock builds this one twice, first at another size, and draws weights both times.
        "linear_proj": None,
    }
    build_by_head(call, module, decision, **linears)
    if decision.layout.ranks == 1:
        return
    module.linear_kv_down_proj.register_forward_hook(partial(_whole, config.qk_pos_emb_head_dim))
    if latent.query_down:
        module.linear_q_down_proj.register_forward_hook(partial(_whole, 0))
        for parameter in module.q_layernorm.parameters():
            # Megatron would sum these gradients for the norm's name, though each is complete.
            parameter.average_gradients_across_tp_domain = not config.sequence_parallel


def _whole(
    rotary_features: int,
    linear: UnalignedColumnParallelLinear,
    inputs: object,
    outputs: tuple[Tensor, None],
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
