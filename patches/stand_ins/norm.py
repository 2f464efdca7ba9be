"""Extends Megatron's fallback to torch's norms with the options that Apex and TE support."""

from __future__ import annotations

from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.torch_norm import WrappedTorchNorm
from torch import Tensor
from torch.nn import LayerNorm

from mindspeed_tp.backends import current_backend
from mindspeed_tp.layers.sharded import config_with
from mindspeed_tp.ops.norm import FusedRMSNorm, ZeroCenteredLayerNorm, ZeroCenteredRMSNorm
from mindspeed_tp_patches.engine import Call, patch

_ZERO_CENTERED = {"LayerNorm": ZeroCenteredLayerNorm, "RMSNorm": ZeroCenteredRMSNorm}


@patch(
    "megatron.core.ops.norm.torch_norm:WrappedTorchNorm.__new__",
    "megatron.core.transformer.torch_norm:WrappedTorchNorm.__new__",
    reason="It lacks sequence parallelism, zero-centred weights, a float32 residual and more.",
)
def build_norm(call: Call, config: TransformerConfig, hidden_size: int, eps: float) -> object:
    if config.layernorm_zero_centered_gamma and config.normalization in _ZERO_CENTERED:
        norm = _ZERO_CENTERED[config.normalization](hidden_size, eps=eps)
    else:
        refused = ("sequence_parallel", "persist_layer_norm", "memory_efficient_layer_norm")
        norm = call(config=config_with(config, **dict.fromkeys(refused, False)))
        if config.normalization == "RMSNorm" and current_backend().has_own_rms_norm:
            norm = FusedRMSNorm(norm.normalized_shape, norm.eps)
    if config.fp32_residual_connection:
        norm.register_forward_pre_hook(_in_the_weights_dtype)
    if config.sequence_parallel:
        for parameter in norm.parameters():
            # Each rank sees some of the tokens; Megatron sums the gradients that carry this mark.
            parameter.sequence_parallel = True
    return norm


def _in_the_weights_dtype(norm: LayerNorm, inputs: tuple[Tensor, ...]) -> Tensor:
    """The linear after the norm takes no float32 input in half precision."""
    return inputs[0].to(norm.weight.dtype)


@patch(
    "megatron.core.models.vision.clip_vit_model:CLIPViTModel.__init__",
    part="CLIP",
    reason="Without TE it builds torch's LayerNorm with a config, and fails.",
)
def build_clip(call: Call, model: object, ln_pre_impl: object, ln_post_impl: object) -> None:
    norms = {"ln_pre_impl": ln_pre_impl, "ln_post_impl": ln_post_impl}
    call(**{name: WrappedTorchNorm for name, kind in norms.items() if kind is LayerNorm})
