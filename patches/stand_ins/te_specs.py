"""The specs of Transformer Engine (TE), where that is absent or cannot serve."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import TypeAlias

from megatron.core.models.gpt import gpt_layer_specs
from megatron.core.tensor_parallel import ColumnParallelLinear
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules

from mindspeed_tp.layers.unfused_attention import LocalAttentionForTE
from mindspeed_tp_patches.engine import Call, patch
from mindspeed_tp_patches.engine.call import Target
from mindspeed_tp_patches.stand_ins.absent import note, usable
from mindspeed_tp_patches.stand_ins.norm_keys import LATENT_NORMS, MLP_NORM

_STAND_IN = "mindspeed_tp_stand_in"
_TE_SUBMODULES = "get_gpt_layer_with_transformer_engine_submodules"

#: Of a layer, or of a block of layers.
Spec: TypeAlias = ModuleSpec | TransformerBlockSubmodules


@patch(
    "megatron.core.models.gpt.gpt_layer_specs:get_gpt_layer_with_transformer_engine_spec",
    reason="TE may be absent, and its layers need sizes that divide.",
)
def te_spec(call: Call) -> ModuleSpec:
    """The spec remembers a local one with the same checkpoint keys, for the model to choose."""
    described = call
    if hasattr(gpt_layer_specs, _TE_SUBMODULES):  # Then the target only passes its arguments on.
        described = Call(Target(gpt_layer_specs, _TE_SUBMODULES), call.args, call.kwargs)
    kept = ("num_experts", "qk_layernorm", "multi_latent_attention", "qk_l2_norm")
    options = {name: described.argument(name) for name in kept}

    def local_spec() -> ModuleSpec:
        # The RMSNorm form takes torch's norms, which follow the config as TE's do.
        spec = gpt_layer_specs.get_gpt_layer_local_spec(
            **options, moe_grouped_gemm=False, normalization="RMSNorm"
        )
        _stand_in_for_te(spec, has_experts=bool(options["num_experts"]))
        return spec

    spec = call() if usable("transformer_engine") else local_spec()
    spec.metainfo[_STAND_IN] = (local_spec, _fingerprint(spec))
    return spec


@patch(
    "megatron.core.models.gpt.gpt_layer_specs:get_gpt_decoder_block_spec",
    reason="Its final norm comes from TE, which may be absent.",
)
def te_block_spec(call: Call, use_transformer_engine: bool) -> TransformerBlockSubmodules:
    if not use_transformer_engine or usable("transformer_engine"):
        return call()
    block = call(use_transformer_engine=False, normalization="RMSNorm")
    for spec in block.layer_specs:
        _stand_in_for_te(spec, has_experts="MoELayer" in repr(spec.submodules.mlp))
        spec.metainfo[_STAND_IN] = None
    return block


@patch(
    "megatron.core.models.gpt.gpt_layer_specs:get_gpt_mtp_block_spec",
    part="MTP",
    reason="Its norms and its projection come from TE, which may be absent.",
)
def te_mtp_spec(call: Call, use_transformer_engine: bool) -> object:
    return call(use_transformer_engine=use_transformer_engine and usable("transformer_engine"))


def _stand_in_for_te(spec: ModuleSpec, has_experts: bool) -> None:
    """Gives a local spec TE's meaning of masks, and TE's checkpoint keys.

    It has those keys by itself only in a dense layer without MLA.
    """
    keys, attention = spec.submodules.sharded_state_dict_keys_map, spec.submodules.self_attention
    attention.submodules.core_attention = LocalAttentionForTE
    if has_experts:
        keys.pop(MLP_NORM.local, None)
    else:
        keys[MLP_NORM.local] = MLP_NORM.fused
    if hasattr(attention.submodules, "kv_layernorm"):
        keys.update(LATENT_NORMS)


def has_local_attention(spec: Spec) -> bool:
    layers = (getattr(each, "submodules", None) for each in _layer_specs(spec))
    parts = (getattr(getattr(each, "self_attention", None), "submodules", None) for each in layers)
    cores = (getattr(each, "core_attention", None) for each in parts)
    return any(core in (DotProductAttention, LocalAttentionForTE) for core in cores)


def _fingerprint(spec: ModuleSpec) -> str:
    """Of all but the type of mask, which the local spec can take over."""
    return re.sub(
        r"<AttnMaskType\.\w+: \d+>", "", repr((spec.module, spec.params, spec.submodules))
    )


def _layer_specs(spec: Spec) -> list[ModuleSpec]:
    return getattr(spec, "layer_specs", None) or [spec]


def lacks_te(spec: Spec) -> bool:
    """Whether the script asked for TE's layers, and there is no TE."""
    asked = any(_STAND_IN in getattr(each, "metainfo", ()) for each in _layer_specs(spec))
    return asked and not usable("transformer_engine")


def without_te(spec: Spec, also_where_present: bool) -> Spec:
    """A layer's or a block's spec, with local layers for TE's. Edited specs stay as they are."""
    present = usable("transformer_engine")
    if present and not also_where_present:
        return spec
    if hasattr(spec, "layer_specs"):
        layers = [without_te(each, also_where_present) for each in spec.layer_specs]
        return replace(spec, layer_specs=layers)
    if _STAND_IN not in getattr(spec, "metainfo", ()):
        return spec
    note("local layers for TE's")
    if not present:
        return spec
    local_spec, fingerprint = spec.metainfo[_STAND_IN]
    if _fingerprint(spec) != fingerprint:
        return spec
    local = local_spec()
    local.submodules.self_attention.params = spec.submodules.self_attention.params
    return local


def mtp_without_te(block: Spec) -> Spec:
    """Multi-token prediction's spec, with local layers for TE's. TE's norms serve as they are."""

    def local(spec: ModuleSpec) -> ModuleSpec:
        parts = spec.submodules
        inner = "mtp_model_layer" if hasattr(parts, "mtp_model_layer") else "transformer_layer"
        changes = {inner: without_te(getattr(parts, inner), also_where_present=True)}
        if getattr(parts.eh_proj, "__name__", None) == "TEColumnParallelLinear":
            changes["eh_proj"] = ColumnParallelLinear
        return replace(spec, submodules=replace(parts, **changes))

    if not hasattr(block, "layer_specs"):
        return block
    return replace(block, layer_specs=list(map(local, block.layer_specs)))
