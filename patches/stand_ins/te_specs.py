"""Scripts written for Transformer Engine (TE) and Apex, where those are absent or cannot serve."""

from __future__ import annotations

import importlib.util
import re
from dataclasses import replace
from functools import cache
from typing import Any

from megatron.core.models.gpt import gpt_layer_specs
from megatron.core.tensor_parallel import ColumnParallelLinear, inference_layers
from megatron.core.transformer import multi_latent_attention
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.moe import moe_utils

from mindspeed_tp import environment
from mindspeed_tp.backends import current_backend
from mindspeed_tp.layers.unfused_attention import LocalAttentionForTE
from mindspeed_tp_patches.engine.registry import Original, bind, patch
from mindspeed_tp_patches.stand_ins.norm_keys import LATENT_NORMS, MLP_NORM

_STAND_IN = "mindspeed_tp_stand_in"

# For each option: the module that it needs, the value that needs it, and the value that does not.
_OPTIONS = {
    "apply_rope_fusion": ("transformer_engine", True, False),
    "cross_entropy_fusion_impl": ("transformer_engine", "te", "native"),
    "masked_softmax_fusion": ("scaled_masked_softmax_cuda", True, False),
    "moe_grouped_gemm": ("grouped_gemm", True, False),
    "moe_permute_fusion": ("transformer_engine", True, False),
    "moe_router_fusion": ("transformer_engine", True, False),
    "moe_router_aux_loss_fusion": ("transformer_engine", True, False),
    "persist_layer_norm": ("apex", True, False),
}

_changes: dict[str, None] = {}


@cache
def usable(module: str) -> bool:
    return current_backend().device == "cuda" and importlib.util.find_spec(module) is not None


def note(change: str) -> None:
    _changes[change] = None


def report() -> None:
    """One line for all that has changed since the last one, and never the same line twice."""
    if _changes:
        _warn(f"mindspeed-tp stands in for Transformer Engine or Apex: {'; '.join(_changes)}.")
    _changes.clear()


_warn = cache(environment.warn_once_per_job)


def mend_te_imports() -> None:
    """Without TE, the router, MLA and multi-token prediction use names that are missing or fake."""
    vars(moe_utils).setdefault("te_general_gemm", None)
    if not isinstance(multi_latent_attention.TELinear, type):
        multi_latent_attention.HAVE_TE = False
    for module, names in (
        (multi_latent_attention, ["QuantizedTensor"]),
        (inference_layers, [name for name in vars(inference_layers) if name.endswith("Linear")]),
    ):
        for name in names:
            if not isinstance(getattr(module, name, type), type):
                setattr(module, name, type(name, (), {}))  # Nothing is an instance of it.


def relax_options(config: Any) -> None:
    for name, (module, needy, plain) in _OPTIONS.items():
        if (
            getattr(config, name, None) == needy
            and not usable("transformer_engine")
            and not usable(module)
        ):
            setattr(config, name, plain)
            note(f"{name}={plain}")


@patch(
    "megatron.core.models.gpt.gpt_layer_specs:get_gpt_layer_with_transformer_engine_spec",
    reason="TE may be absent, and its layers need sizes that divide.",
)
def te_spec(original: Original, *args: Any, **kwargs: Any) -> Any:
    """The spec remembers a local one with the same checkpoint keys, for the model to choose."""
    described = getattr(
        gpt_layer_specs, "get_gpt_layer_with_transformer_engine_submodules", original
    )
    asked = bind(described, *args, **kwargs).arguments
    kept = ("num_experts", "qk_layernorm", "multi_latent_attention", "qk_l2_norm")

    def local_spec() -> Any:
        # The RMSNorm form takes torch's norms, which follow the config as TE's do.
        options = {name: asked[name] for name in kept}
        spec = gpt_layer_specs.get_gpt_layer_local_spec(
            **options, moe_grouped_gemm=False, normalization="RMSNorm"
        )
        _stand_in_for_te(spec, has_experts=bool(asked["num_experts"]))
        return spec

    spec = original(*args, **kwargs) if usable("transformer_engine") else local_spec()
    spec.metainfo[_STAND_IN] = (local_spec, _fingerprint(spec))
    return spec


@patch(
    "megatron.core.models.gpt.gpt_layer_specs:get_gpt_decoder_block_spec",
    reason="Its final norm comes from TE, which may be absent.",
)
def te_block_spec(original: Original, *args: Any, **kwargs: Any) -> Any:
    call = bind(original, *args, **kwargs)
    if not call.arguments["use_transformer_engine"] or usable("transformer_engine"):
        return original(*args, **kwargs)
    call.arguments.update(use_transformer_engine=False, normalization="RMSNorm")
    block = original(*call.args, **call.kwargs)
    for spec in block.layer_specs:
        _stand_in_for_te(spec, has_experts="MoELayer" in repr(spec.submodules.mlp))
        spec.metainfo[_STAND_IN] = None
    return block


@patch(
    "megatron.core.models.gpt.gpt_layer_specs:get_gpt_mtp_block_spec",
    reason="Its norms and its projection come from TE, which may be absent.",
)
def te_mtp_spec(original: Original, *args: Any, **kwargs: Any) -> Any:
    call = bind(original, *args, **kwargs)
    call.arguments["use_transformer_engine"] &= usable("transformer_engine")
    return original(*call.args, **call.kwargs)


def _stand_in_for_te(spec: Any, has_experts: bool) -> None:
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


def has_local_attention(spec: Any) -> bool:
    layers = (getattr(each, "submodules", None) for each in _layer_specs(spec))
    parts = (getattr(getattr(each, "self_attention", None), "submodules", None) for each in layers)
    cores = (getattr(each, "core_attention", None) for each in parts)
    return any(core in (DotProductAttention, LocalAttentionForTE) for core in cores)


def _fingerprint(spec: Any) -> str:
    """Of all but the type of mask, which the local spec can take over."""
    return re.sub(
        r"<AttnMaskType\.\w+: \d+>", "", repr((spec.module, spec.params, spec.submodules))
    )


def _layer_specs(spec: Any) -> list[Any]:
    return getattr(spec, "layer_specs", None) or [spec]


def lacks_te(spec: Any) -> bool:
    """Whether the script asked for TE's layers, and there is no TE."""
    asked = any(_STAND_IN in getattr(each, "metainfo", ()) for each in _layer_specs(spec))
    return asked and not usable("transformer_engine")


def without_te(spec: Any, also_where_present: bool) -> Any:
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


def mtp_without_te(block: Any) -> Any:
    """Multi-token prediction's spec, with local layers for TE's. TE's norms serve as they are."""

    def local(spec: Any) -> Any:
        parts = spec.submodules
        inner = "mtp_model_layer" if hasattr(parts, "mtp_model_layer") else "transformer_layer"
        changes = {inner: without_te(getattr(parts, inner), also_where_present=True)}
        if getattr(parts.eh_proj, "__name__", None) == "TEColumnParallelLinear":
            changes["eh_proj"] = ColumnParallelLinear
        return replace(spec, submodules=replace(parts, **changes))

    if not hasattr(block, "layer_specs"):
        return block
    return replace(block, layer_specs=list(map(local, block.layer_specs)))
