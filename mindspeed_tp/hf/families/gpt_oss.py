"""gpt-oss: biases everywhere, attention sinks, and experts with a clamped GeGLU."""

from __future__ import annotations

from mindspeed_tp.hf.architecture import Settings
from mindspeed_tp.hf.config import Config
from mindspeed_tp.hf.families import experts, llama, rope, windows
from mindspeed_tp.hf.families.family import Family
from mindspeed_tp.hf.sizes import ModelSizes
from mindspeed_tp.hf.tensors import ATTENTION, EXPERTS, ROUTER
from mindspeed_tp.hf.transforms import ALTERNATING_GATE_AND_UP, SAME, TRANSPOSED

_MODULES = llama.MODULES | {
    f"{ATTENTION}core_attention.softmax_offset": ("self_attn.sinks", SAME),
    ROUTER: ("mlp.router", SAME),
    f"{EXPERTS}linear_fc1.weight": ("mlp.experts.gate_up_proj", ALTERNATING_GATE_AND_UP),
    f"{EXPERTS}linear_fc1.bias": ("mlp.experts.gate_up_proj_bias", ALTERNATING_GATE_AND_UP),
    f"{EXPERTS}linear_fc2.weight": ("mlp.experts.down_proj", TRANSPOSED),
    f"{EXPERTS}linear_fc2.bias": ("mlp.experts.down_proj_bias", SAME),
}


def _read(config: Config, sizes: ModelSizes) -> Settings:
    config.require("attention_bias", True)
    config.require("swiglu_alpha", 1.702, None)  # Megatron's quick GELU has this constant.
    return {
        **llama.layers(config),
        **rope.read(rope.parameters(config)),
        **windows.by_layer_type(config, sizes),
        **experts.softmax_router(config, sizes, normalises=True),
        "add_bias_linear": True,
        "softmax_type": "learnable",
        "swiglu": False,
        "quick_geglu": True,
        "glu_linear_offset": 1.0,
        "activation_func_clamp_value": config.number("swiglu_limit", 7.0),
        "bias_activation_fusion": False,  # It would clamp before it adds the bias.
        # Megatron needs both for experts with biases.
        "expert_tensor_parallel_size": 1,
        "bias_dropout_fusion": False,
    }


GPT_OSS = Family(
    "gpt-oss",
    "GptOssForCausalLM",
    _read,
    _MODULES,
    notes="Dequantised from MXFP4. Its experts have biases, so their TP size must be 1",
)
