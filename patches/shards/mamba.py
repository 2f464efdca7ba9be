"""Mamba2, split by head.

The heads of a group share B and C, and one norm. Where a group lies on several ranks, its owner
sends B and C to the others, and the ranks add up the norm's sum of squares.
"""

from __future__ import annotations

import importlib
from functools import cache, partial
from types import MethodType, ModuleType, SimpleNamespace
from typing import Any, cast

import torch
import torch.nn.functional as F
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer import TransformerConfig
from torch import Tensor
from torch.distributed import ProcessGroup

from mindspeed_tp.collectives import functions
from mindspeed_tp.layers.mixer import MixerCall
from mindspeed_tp.layers.shard_spec import ShardSpec, columns, rows
from mindspeed_tp.layers.sharded import config_with
from mindspeed_tp.layers.state import decision_of
from mindspeed_tp.layout import axes, refusals
from mindspeed_tp.layout.decision import Unaligned
from mindspeed_tp.layout.mixers import Mixer, MixerLayout
from mindspeed_tp.layout.reasons import Reason
from mindspeed_tp.ops import recurrence
from mindspeed_tp_patches.engine import Call, patch, registry, temporary, versions
from mindspeed_tp_patches.policy import decisions, modules
from mindspeed_tp_patches.shards import layer_kinds

MODULE = "megatron.core.ssm.mamba_mixer"
LAYER, PART = f"{MODULE}:MambaMixer", "Mamba"
SCOPE: dict[str, Any] = {"part": PART, "on_import": True}
NO_KERNELS = Reason(
    "Mamba without its kernels", axes.MAMBA_HEADS, "install mamba-ssm and causal-conv1d"
)
_CONVOLUTION_UNIT = 8  # of the channels, in the kernel of causal-conv1d
#: Our code calls the first of these methods. The others serve generation, which is refused.
_MAY_BE_OVERRIDDEN = ("_ssm_training", "_static_prefill", "ssm_prefill", "ssm_decode")


@cache
def kernels() -> ModuleType:
    """Returns Megatron's module that has imported mamba_ssm and causal-conv1d, if it could."""
    return importlib.import_module(MODULE)


def _on_kernels() -> bool:
    return kernels().HAVE_MAMBA_SSM and kernels().causal_conv1d_fn is not None


decisions.LACKING_KERNELS[axes.MAMBA_HEADS] = lambda: None if _on_kernels() else NO_KERNELS


class GroupRMSNorm(torch.nn.Module):
    """Stands in for mamba_ssm's norm, which normalizes each run of `group_size` features."""

    def __init__(self, size: int, eps: float, group_size: int, **options: Any) -> None:
        super().__init__()
        self.eps, self.group_size = eps, group_size
        self.weight = torch.nn.Parameter(torch.ones(size, dtype=options["dtype"]).cuda())

    def forward(self, x: Tensor) -> Tensor:
        normed = F.rms_norm(
            x.float().unflatten(-1, (-1, self.group_size)), [self.group_size], eps=self.eps
        )
        return (normed.flatten(-2) * self.weight.float()).to(x.dtype)


def shard_specs(layout: MixerLayout, options: dict[str, bool]) -> dict[str, ShardSpec]:
    """The sections have the names under which stock stores them."""
    convolved = {"x": layout.inner, "B": layout.shared, "C": layout.shared}
    weight, bias = _convolutions_names()
    return {
        "in_proj": rows(z=layout.inner, **convolved, dt=layout.scalars),
        weight: rows(**convolved),
        bias: rows(**convolved),
        "dt_bias": rows(layout.heads),
        "A_log": rows(layout.heads),
        "D": rows(layout.inner if options["D_has_hdim"] else layout.heads),
        **({"norm.weight": rows(layout.inner)} if options["rmsnorm"] else {}),
        "out_proj": columns(layout.inner),
    }


def _convolutions_names() -> tuple[str, str]:
    joint = "_" if versions.MAMBA_HAS_BARE_CONVOLUTION.hold() else "."
    return f"conv1d{joint}weight", f"conv1d{joint}bias"


@patch(f"{LAYER}.__init__", reason="It needs mamba_ssm, and groups that divide.", **SCOPE)
def build(call: Call, layer: Any, config: TransformerConfig, pg_collection: Any) -> None:
    group, hybrid = modules.tp_group_of(pg_collection), config_with(config, is_hybrid_model=True)
    decision = decisions.decision_of_part(hybrid, group, axes.MAMBA_HEADS)
    options = {name: call.argument(name) for name in ("D_has_hdim", "rmsnorm")}
    mixer = Mixer.of_mamba(config, call.argument("expand") * call.argument("d_model"))
    layout = layer_kinds.layout_for(call, layer, decision, mixer, _MAY_BE_OVERRIDDEN)
    if decision is None or layout is None:
        specs = shard_specs(MixerLayout.equal(mixer, pg_collection.tp.size()), options)
        return layer_kinds.build_stock(call, layer, specs)
    registry.require(PART)
    # Stock's helper for context parallelism needs heads that divide, and is never called.
    stand_ins: dict[str, Any] = {
        "HAVE_MAMBA_SSM": True,
        "HAVE_EINOPS": True,
        "MambaContextParallel": SimpleNamespace,
    }
    if not kernels().HAVE_MAMBA_SSM:
        stand_ins["ExtendedRMSNorm"] = GroupRMSNorm
    sizes = {"mamba_num_heads": mixer.heads, "mamba_num_groups": mixer.groups}
    # These keep the constructor from asking for kernels that are never called.
    plain: dict[str, object] = {"mamba_kernel_backend": "triton"}
    if not _on_kernels():  # Plain torch keeps its states in float32.
        plain["mamba_training_ssm_states_dtype"] = None
    with temporary.attributes(kernels(), **stand_ins):
        specs = shard_specs(layout, options)
        layer_kinds.build_whole(call, layer, decision, axes.MAMBA_HEADS, sizes, specs, plain)
    _set_sizes(layer, layout, pg_collection.tp.rank())
    if layer.rmsnorm and layout.groups_span_ranks:  # The module stays, so that hooks on it run.
        forward = partial(_norm_across_ranks, type(layer.norm), decision, pg_collection.tp)
        layer.norm.forward = MethodType(forward, layer.norm)
    return None


def _set_sizes(layer: Any, layout: MixerLayout, rank: int) -> None:
    """A subclass finds the sections of the input projection's output by these attributes."""
    splits = {"d_inner": layout.inner, "ngroups": layout.groups, "nheads": layout.scalars}
    for name, split in splits.items():
        setattr(layer, f"{name}_local_tp", split.sizes[rank])
        setattr(layer.cp, f"{name}_local_tpcp", split.sizes[rank])


@patch(f"{LAYER}.sharded_state_dict", reason="It checks its shards for equal sizes.", **SCOPE)
def save(call: Call, layer: Any) -> dict[str, Any]:
    return layer_kinds.save_by_section(call, layer, ("in_proj.weight", *_convolutions_names()))


@patch(
    f"{LAYER}.refresh_cache",
    releases=versions.MAMBA_FILLS_A_CACHE_IN_EVAL,
    reason="`eval()` calls it, to fill a cache for generation that has equal shards.",
    **SCOPE,
)
def refresh_cache(call: Call, layer: Any) -> None:
    if decision_of(layer) is None:
        call()


@patch(f"{LAYER}.forward", reason="It takes its heads to be whole, equal groups.", **SCOPE)
def run(
    call: Call,
    layer: Any,
    hidden_states: Tensor,
    inference_context: object,
    inference_params: object = None,
    packed_seq_params: PackedSeqParams | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Maps `[tokens, batch, hidden]` to the same shape, and returns the bias still to be added."""
    if (decision := decision_of(layer)) is None:
        return call()
    if inference_context or inference_params:
        raise refusals.refusal("inference", decision.reasons, PART)
    projected, _ = layer.in_proj(hidden_states)
    method = layer._ssm_training if versions.MAMBA_TAKES_PACKS.hold() else partial(_recur, layer)
    return layer.out_proj(method(projected, packed_seq_params))


@patch(
    f"{LAYER}._ssm_training",
    releases=versions.MAMBA_TAKES_PACKS,
    reason="It takes its heads to be whole, equal groups.",
    **SCOPE,
)
def recur(
    call: Call, layer: Any, zxBCdt: Tensor, packed_seq_params: PackedSeqParams | None
) -> Tensor:
    return _recur(layer, zxBCdt, packed_seq_params) if decision_of(layer) else call()


def _recur(layer: Any, projected: Tensor, packed_seq_params: PackedSeqParams | None) -> Tensor:
    """Maps the input projection's `[tokens, batch, features]` to the output projection's input."""
    decision, groups = cast(Unaligned, decision_of(layer)), layer.pg_collection
    layout = decision.layout.mixers[axes.MAMBA_HEADS]
    this = MixerCall.of(projected, packed_seq_params, layout, (groups.tp, groups.cp))
    scan = _in_one_kernel if _on_kernels() and this.needs_no_other_rank else _step_by_step
    output = this.own_tokens(scan(layer, this, this.whole_sequence(projected)))
    return layer.norm(output) if layer.rmsnorm else output


def _convolution(layer: Any) -> tuple[Tensor, Tensor]:
    weight, bias = map(layer.get_parameter, _convolutions_names())
    return weight.squeeze(1), bias


def _skip_weights(layer: Any, this: MixerCall) -> Tensor:
    """Returns D, as `[heads]` or as `[heads, head size]`."""
    own = this.of_heads(layer.D).float()
    return own.view(-1, layer.headdim) if layer.D_has_hdim else own


def _kernel_options(layer: Any, this: MixerCall) -> dict[str, Any]:
    options = {"D": _skip_weights(layer, this), "seq_idx": this.document_numbers}
    if getattr(kernels(), "MAMBA_HAS_STATE_DTYPE", False):
        options["state_dtype"] = layer.mamba_training_ssm_states_dtype
    return options


def _in_one_kernel(layer: Any, this: MixerCall, projected: Tensor) -> Tensor:
    """Maps `[batch, tokens, features]` of whole groups to `[batch, tokens, heads x size]`."""
    return kernels().mamba_split_conv1d_scan_combined(
        projected.contiguous(),
        *_convolution(layer),
        layer.dt_bias.float(),
        -layer.A_log.float().exp(),
        chunk_size=layer.chunk_size,
        headdim=None if layer.D_has_hdim else layer.headdim,
        ngroups=len(this.layout.groups_of(this.heads)),
        norm_before_gate=False,
        **_kernel_options(layer, this),
    )


def _step_by_step(layer: Any, this: MixerCall, projected: Tensor) -> Tensor:
    """Like `_in_one_kernel`, but exchanges B and C between the convolution and the scan."""
    layout, rank = this.layout, this.tp_group.rank()
    inner, shared, scalars = (s.sizes[rank] for s in (layout.inner, layout.shared, layout.scalars))
    z, x, of_groups, dt = projected.split([inner, inner, 2 * shared, scalars], dim=-1)

    def of_own_channels(parameter: Tensor) -> Tensor:
        return torch.cat([this.of_heads(parameter[:inner], dim=0), parameter[inner:]])

    weight, bias = map(of_own_channels, _convolution(layer))
    convolved = _convolve(layer, this, torch.cat([this.of_heads(x), of_groups], -1), weight, bias)
    x, b, c = convolved.split([convolved.size(-1) - 2 * shared, shared, shared], dim=-1)
    b, c = this.shared_for_heads(b, c, each_head=False)
    x, z = (each.unflatten(-1, (len(this.heads), -1)) for each in (x, this.of_heads(z)))
    (dt,) = this.scalars_for_heads(dt)
    rate, dt_bias = (this.of_heads(each).float() for each in (layer.A_log, layer.dt_bias))
    rate, skip = -rate.exp(), _skip_weights(layer, this)
    if _on_kernels():
        options = {"z": z, "dt_bias": dt_bias, **_kernel_options(layer, this)}
        inputs = x, dt, rate, b, c, layer.chunk_size
        return kernels().mamba_chunk_scan_combined(*inputs, dt_softplus=True, **options).flatten(2)
    step, exact = F.softplus(dt.float() + dt_bias), x.float()
    scanned = recurrence.state_space(c, b, exact * step[..., None], step * rate, this.positions)
    output = (scanned + exact * skip.view(len(this.heads), -1)) * F.silu(z.float())
    return output.flatten(2).to(x.dtype)


def _convolve(layer: Any, this: MixerCall, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    if _on_kernels() and x.size(-1) % _CONVOLUTION_UNIT == 0:
        options = {"seq_idx": this.document_numbers, "activation": layer.activation}
        return kernels().causal_conv1d_fn(x.mT, weight, bias, **options).mT
    return F.silu(recurrence.causal_convolution(x, weight, bias, this.positions))


def _norm_across_ranks(
    built_as: type, decision: Unaligned, group: ProcessGroup, norm: Any, x: Tensor
) -> Tensor:
    """Normalizes `[tokens, batch, own heads x size]` by the root mean square of whole groups."""
    replaced = type(norm).forward
    if replaced.__globals__["__name__"] not in {each.__module__ for each in built_as.__mro__}:
        raise refusals.refusal("other_layers", decision.reasons, "a forward for Mamba's norm")
    layout = decision.layout.mixers[axes.MAMBA_HEADS]
    mixer = layout.mixer
    heads = layout.heads.rows(group.rank())
    own, sizes = layout.groups_of(heads), [n * mixer.head_size for n in layout.group_sizes(heads)]
    parts = x.float().split(sizes, dim=-1)
    squares = torch.stack([each.square().sum(-1) for each in parts], dim=-1)
    of_all = functions.all_reduce(F.pad(squares, (own.start, mixer.groups - own.stop)), group)
    means = functions.sum_gradients(of_all, group)[..., own.start : own.stop] / norm.group_size
    scales = (means + norm.eps).rsqrt().split(1, dim=-1)
    normed = torch.cat([each * scale for each, scale in zip(parts, scales, strict=True)], dim=-1)
    return (normed * norm.weight.float()).to(x.dtype)
