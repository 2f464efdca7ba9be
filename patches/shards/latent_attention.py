"""Multi-latent attention: up-projections split by head, down-projections by single features.

In TE's spec every rank has the whole down-projections.
"""

from __future__ import annotations

import pkgutil
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.attention import Attention
from megatron.core.transformer.identity_op import IdentityOp
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.nn import Module

from mindspeed_tp.collectives import functions, sequence
from mindspeed_tp.layers.like_te.linear import LayerNormColumnParallelLinear
from mindspeed_tp.layers.shard_spec import ShardSpec, columns, rows
from mindspeed_tp.layers.sharded import ShardedLayer
from mindspeed_tp.layers.state import decision_of
from mindspeed_tp.layout import axes
from mindspeed_tp.layout.decision import Unaligned
from mindspeed_tp.layout.model import Latent
from mindspeed_tp_patches.engine import Call, patch, versions
from mindspeed_tp_patches.policy import specs
from mindspeed_tp_patches.policy.job import extras_of
from mindspeed_tp_patches.shards.attention_parts import build_by_head, decision_by_head
from mindspeed_tp_patches.stand_ins import absent

MLA = "megatron.core.transformer.multi_latent_attention"
RESOLVER = "megatron.core.transformer.mla_qk_norm_config:QKNormConfigResolver"


@patch(
    f"{MLA}:MLASelfAttention.__init__",
    part="MLA",
    reason="It gives every rank the same number of heads, and needs TE's core attention.",
)
def build_latent_attention(call: Call, module: Attention, config: TransformerConfig) -> None:
    decision = decision_by_head(call, module)
    if decision and decision.shape.latent:
        _build_by_head(call, module, decision, decision.shape.latent)
        heads = tuple(map(len, decision.layout.attention.heads_by_rank))
    else:
        call()
        heads = (module.num_attention_heads_per_partition,)
    # The kernel is tuned over blocks of 1, 2, 4 and more heads, and overruns a last, partial one.
    overruns = versions.MLA_ROPE_KERNEL_OVERRUNS.hold() and any(n & (n - 1) for n in heads)
    if overruns and config.apply_rope_fusion:
        config.apply_rope_fusion = False
        absent.record(
            f"apply_rope_fusion=False, whose kernel is wrong for {max(heads)} latent heads"
        )
    if module.pg_collection.tp is not None and module.pg_collection.tp.size() > 1:
        _complete_down_projections(module, config)


def _build_by_head(call: Call, module: Attention, decision: Unaligned, latent: Latent) -> None:
    config, submodules = call.argument("config"), call.argument("submodules")
    if versions.MLA_RESOLVES_ITS_NORMS.hold():  # It may choose other classes than the spec's.
        chosen = pkgutil.resolve_name(RESOLVER)(config, submodules).resolve()
        submodules = replace(submodules, **chosen)
    # Stock insists on a bare class for the down-projections, so `build_layer` gives them specs.
    replicated = pkgutil.resolve_name(f"{MLA}:TELinear")
    for name in ("linear_kv_down_proj", "linear_q_down_proj")[: 2 if latent.query_down else 1]:
        if getattr(submodules, name) is not replicated:
            specs.unaligned_class(submodules, name, decision)
    heads = decision.layout.attention

    def projection(features: int) -> ShardSpec:
        """Makes the spec from the size, since stock builds `linear_proj` with two head sizes."""
        return replace(columns(heads.features(features // heads.heads.total)), axis=axes.HEADS)

    query = "linear_q_up_proj" if latent.query_down else "linear_q_proj"
    linears: dict[str, Any] = {
        query: rows(heads.features(latent.query_per_head)),
        "linear_kv_up_proj": rows(heads.features(latent.key_value_per_head)),
        "linear_proj": projection,
    }
    build_by_head(call.with_changes(submodules=submodules), module, decision, linears)
    if latent.query_down and decision.layout.ranks > 1:
        for parameter in module.q_layernorm.parameters():
            # Going by its name, Megatron would sum this norm's gradients, though each is complete.
            parameter.average_gradients_across_tp_domain = not config.sequence_parallel


@patch(
    f"{RESOLVER}._is_fused_norm_linear",
    releases=versions.MLA_RESOLVES_ITS_NORMS,
    part="MLA",
    reason="It recognises only TE's fused norm and linear.",
)
def is_fused(call: Call, resolver: object, module_spec: object) -> bool:
    return call() or specs.has_fused_norm(module_spec)


@patch(
    f"{RESOLVER}.resolve",
    releases=versions.MLA_RESOLVES_ITS_NORMS,
    part="MLA",
    reason="With no rank for the queries, it adds a norm that Moonlight does not have.",
)
def choose_norms(call: Call, resolver: Any) -> dict[str, object]:
    if resolver.has_q_lora or not extras_of(resolver.config).no_query_norm:
        return call()
    given = resolver.submodules
    plain = (
        resolver.linear_impl if specs.has_fused_norm(given.linear_q_proj) else given.linear_q_proj
    )
    # This is the only form of the queries' projection that it accepts.
    resolver.submodules = replace(
        given, q_layernorm=IdentityOp, linear_q_proj=LayerNormColumnParallelLinear
    )
    return call() | {"linear_q_proj": plain}


@patch(
    f"{MLA}:_prepare_mla_core_attention_value",
    releases=versions.MLA_PADS_PACKED_VALUES,
    part="MLA",
    reason="It pads the values, and later trims an output that it takes for whole heads.",
)
def pad_values(call: Call, parallel_attention: Attention) -> tuple:
    decision = decision_of(parallel_attention)
    is_split = decision and decision.layout.attention.splits_heads
    return call(packed_seq_params=None) if is_split else call()


def _complete_down_projections(module: Attention, config: TransformerConfig) -> None:
    group, down = module.pg_collection.tp, module.linear_kv_down_proj
    for linear in (down, getattr(module, "linear_q_down_proj", None)):
        if isinstance(linear, Module) and isinstance(linear, ShardedLayer):
            linear.register_forward_hook(_whole)
    is_whole = len(down.weight) == config.kv_lora_rank + config.qk_pos_emb_head_dim
    if (is_whole or isinstance(down, ShardedLayer)) and not config.sequence_parallel:
        down.register_forward_hook(partial(_sum_rotary_gradient, config.qk_pos_emb_head_dim, group))


def _whole(linear: Any, inputs: object, outputs: tuple[Tensor, None]) -> tuple[Tensor, None]:
    """Gathers all features of this rank's tokens, to match TE's replicated down-projections.

    For a split down-projection, stock loses the other ranks' gradients of the rotary key.
    """
    group = linear.shard_spec.group
    whole = functions.gather(outputs[0], linear.shard_spec.split, group, dim=-1)
    if linear.sequence_parallel:
        return functions.scatter(whole, sequence.split_to_return(len(whole), group), group), None
    return whole, None


def _sum_rotary_gradient(
    features: int, group: ProcessGroup, linear: object, inputs: object, outputs: tuple[Tensor, None]
) -> tuple[Tensor, None]:
    """Sums the rotary key's gradient, which stock does only under sequence parallelism."""
    latent, rotary = outputs[0].split([outputs[0].size(-1) - features, features], dim=-1)
    return torch.cat([latent, functions.sum_gradients(rotary, group)], dim=-1), None
