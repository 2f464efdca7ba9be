"""Gated DeltaNet, split by value head.

The convolution works on each channel by itself, and the recurrence and the norm on each head. So
ranks exchange only the queries and keys of a key head whose value heads lie on several of them.
"""

from __future__ import annotations

import importlib
import inspect
from functools import cache, partial
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core import tensor_parallel
from megatron.core.extensions import transformer_engine as te
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer import TransformerConfig
from torch import Tensor

from mindspeed_tp.collectives import sequence
from mindspeed_tp.layers.mixer import MixerCall
from mindspeed_tp.layers.shard_spec import ShardSpec, columns, rows
from mindspeed_tp.layers.state import decision_of
from mindspeed_tp.layout import axes, refusals
from mindspeed_tp.layout.mixers import Mixer, MixerLayout
from mindspeed_tp.layout.reasons import Reason
from mindspeed_tp.ops import recurrence
from mindspeed_tp_patches.engine import Call, patch, registry, temporary
from mindspeed_tp_patches.policy import decisions, modules
from mindspeed_tp_patches.shards import layer_kinds
from mindspeed_tp_patches.upstream_fixes import fixes, permalink

PACKAGE = "megatron.core.ssm.gated_delta_net"
LAYER, PART = f"{PACKAGE}:GatedDeltaNet", "Gated DeltaNet"
SCOPE: dict[str, Any] = {"part": PART, "on_import": True}
NO_FLA = Reason("Gated DeltaNet without FLA", axes.GDN_HEADS, "install flash-linear-attention")


@cache
def kernels() -> ModuleType:
    """Returns Megatron's module that has imported flash-linear-attention (FLA), if it could."""
    submodules = importlib.import_module(PACKAGE).GatedDeltaNetSubmodules
    return inspect.getmodule(submodules)  # type: ignore[return-value]


decisions.LACKING_KERNELS[axes.GDN_HEADS] = lambda: None if kernels().HAVE_FLA else NO_FLA


def shard_specs(layout: MixerLayout, has_bias: bool) -> dict[str, ShardSpec]:
    """The sections have the names under which stock stores them."""
    convolved = {"query": layout.shared, "key": layout.shared, "value": layout.inner}
    return {
        "in_proj": rows(**convolved, z=layout.inner, beta=layout.scalars, alpha=layout.scalars),
        "conv1d.weight": rows(**convolved),
        **({"conv1d.bias": rows(**convolved)} if has_bias else {}),
        "A_log": rows(layout.heads),
        "dt_bias": rows(layout.heads),
        "out_proj": columns(layout.inner),
    }


@patch(f"{LAYER}.__init__", reason="It needs FLA, and key heads that divide.", **SCOPE)
def build(
    call: Call, layer: Any, config: TransformerConfig, conv_bias: bool, pg_collection: Any
) -> None:
    decision = decisions.decision_of_part(
        config, modules.tp_group_of(pg_collection), axes.GDN_HEADS
    )
    mixer = Mixer.of_gated_delta_net(config)
    layout = layer_kinds.layout_for(call, layer, decision, mixer)
    if decision is None or layout is None:
        specs = shard_specs(MixerLayout.equal(mixer, pg_collection.tp.size()), conv_bias)
        layer_kinds.build_stock(call, layer, specs)
        return sum_the_norms_gradient(layer)
    registry.require(PART)
    sizes = {"linear_num_key_heads": layout.mixer.groups}
    sizes |= {"linear_num_value_heads": layout.mixer.heads}
    # These make the constructor choose its own plain code, which is never called.
    plain = {"deterministic_mode": True, "gdn_kernel_backend": "torch"}
    vars(layer)["_validate_runtime_cp_size"] = lambda size: None  # Any number of heads will do.
    with temporary.attributes(kernels(), HAVE_FLA=True):
        specs = shard_specs(layout, conv_bias)
        layer_kinds.build_whole(call, layer, decision, axes.GDN_HEADS, sizes, specs, plain)
    del vars(layer)["_validate_runtime_cp_size"]
    return sum_the_norms_gradient(layer)


@fixes(permalink("core/ssm/gated_delta_net.py", 214))
def sum_the_norms_gradient(layer: Any) -> None:
    """Gated DeltaNet's norm sees one rank's heads, but is summed only by sequence parallelism."""

    def summed(gradient: Tensor) -> Tensor:
        total = gradient.clone()
        dist.all_reduce(total, group=layer.pg_collection.tp)
        return total

    if layer.tp_size > 1 and not layer.config.sequence_parallel:
        for parameter in layer.out_norm.parameters():
            if not getattr(parameter, "sum_gradients_across_tp_domain", False):
                parameter.register_hook(summed)


@patch(f"{LAYER}.sharded_state_dict", reason="It checks its shards for equal sizes.", **SCOPE)
def save(call: Call, layer: Any) -> dict[str, Any]:
    names = "in_proj.weight", "conv1d.weight", "conv1d.bias"
    return layer_kinds.save_by_section(call, layer, names)


@patch(
    f"{LAYER}.forward",
    reason="It takes the sequence to be a rank's rows times the TP size, and its heads as equal.",
    **SCOPE,
)
def run(
    call: Call,
    layer: Any,
    hidden_states: Tensor,
    inference_context: object,
    packed_seq_params: PackedSeqParams | None,
    inference_params: object = None,
) -> tuple[Tensor, Tensor | None]:
    config, group = layer.config, layer.pg_collection.tp
    if decision := decision_of(layer):
        if inference_context or inference_params:
            raise refusals.refusal("inference", decision.reasons, PART)
        layout = decision.layout.mixers[axes.GDN_HEADS]
    elif config.sequence_parallel and sequence.uneven_split_of_local(hidden_states, group):
        layout = MixerLayout.equal(Mixer.of_gated_delta_net(config), group.size())
    else:
        return call()
    compute = partial(forward, layer, layout, packed_seq_params)
    if not (layer.training and getattr(layer, "recompute_gdn", False)):
        return compute(hidden_states)
    if config.fp8:
        tracker = tensor_parallel.get_cuda_rng_tracker
        return te.te_checkpoint(compute, False, tracker, group, hidden_states)
    return tensor_parallel.checkpoint(compute, False, hidden_states)


def forward(
    layer: Any, layout: MixerLayout, packing: PackedSeqParams | None, hidden_states: Tensor
) -> tuple[Tensor, Tensor | None]:
    """Maps `[tokens, batch, hidden]` to the same shape, and returns the bias still to be added."""
    groups = layer.pg_collection.tp, layer.pg_collection.cp
    rank, (projected, _) = groups[0].rank(), layer.in_proj(hidden_states)
    this = MixerCall.of(projected, packing, layout, groups)
    shared, inner, scalars = (s.sizes[rank] for s in (layout.shared, layout.inner, layout.scalars))
    sections = [2 * shared, inner, inner, scalars, scalars]
    query_key, value, gate, beta, alpha = this.whole_sequence(projected).split(sections, dim=-1)

    def of_own_channels(parameter: Tensor) -> Tensor:
        of_query_key, of_value = parameter.split(sections[:2])
        return torch.cat([of_query_key, this.of_heads(of_value, dim=0)])

    weight = of_own_channels(layer.conv1d.weight.squeeze(1))
    bias = None if layer.conv1d.bias is None else of_own_channels(layer.conv1d.bias)
    channels = torch.cat([query_key, this.of_heads(value)], dim=-1)
    convolved = _convolve(layer, this, channels, weight, bias)
    query, key, value = convolved.split([shared, shared, convolved.size(-1) - 2 * shared], dim=-1)
    query, key = this.shared_for_heads(query, key, each_head=True)
    value, gate = (x.unflatten(-1, (len(this.heads), -1)) for x in (value, this.of_heads(gate)))
    beta, alpha = this.scalars_for_heads(beta, alpha)
    rate = this.of_heads(layer.A_log).exp()
    log_decay = -rate * F.softplus(alpha.float() + this.of_heads(layer.dt_bias))
    output = _delta_rule(layer, this, query, key, value, log_decay, beta.float().sigmoid())

    def normed(output: Tensor, gate: Tensor) -> Tensor:
        return this.own_tokens(layer._apply_gated_norm(output, gate).reshape(*gate.shape[:2], -1))

    if not getattr(layer, "recompute_norm_out", False):
        return layer.out_proj(normed(output, gate))
    discarded = tensor_parallel.CheckpointWithoutOutput()
    result = layer.out_proj(discarded.checkpoint(normed, output, gate))
    discarded.discard_output_and_register_recompute(result[0])
    return result


def _on_fla(layer: Any) -> bool:
    config = layer.config
    is_asked_for = getattr(config, "gdn_kernel_backend", "fla") != "torch"
    return kernels().HAVE_FLA and is_asked_for and not config.deterministic_mode


def _convolve(
    layer: Any, this: MixerCall, x: Tensor, weight: Tensor, bias: Tensor | None
) -> Tensor:
    fused = getattr(kernels(), "causal_conv1d", None)  # Megatron imports it from 0.17 on.
    if fused and _on_fla(layer) and layer.activation in ("silu", "swish"):
        return fused(x, weight, bias, activation=layer.activation, cu_seqlens=this.bounds)[0]
    return layer.act_fn(recurrence.causal_convolution(x, weight, bias, this.positions))


def _delta_rule(layer: Any, this: MixerCall, query: Tensor, key: Tensor, *more: Tensor) -> Tensor:
    if _on_fla(layer):
        inputs = (each.contiguous() for each in (query, key, *more))
        options = {"use_qk_l2norm_in_kernel": layer.use_qk_l2norm, "cu_seqlens": this.bounds}
        return kernels().chunk_gated_delta_rule(*inputs, **options)[0]
    if layer.use_qk_l2norm:
        query, key = (
            x * (x.square().sum(-1, True) + 1e-6).rsqrt() for x in (query.float(), key.float())
        )
    value, log_decay, beta = more
    query = query * query.size(-1) ** -0.5
    return recurrence.gated_delta_rule(query, key, value, log_decay, beta, this.positions)
