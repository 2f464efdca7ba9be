"""Qwen2 adds a QKV bias to Llama, and Qwen3 adds norms on queries and keys.

Both also come with experts. Qwen2-MoE has a shared expert too, with a gate of its own.
"""

from __future__ import annotations

from mindspeed_tp.hf.architecture import Settings
from mindspeed_tp.hf.config import Config
from mindspeed_tp.hf.families import experts, llama, windows
from mindspeed_tp.hf.families.family import Family
from mindspeed_tp.hf.sizes import ModelSizes
from mindspeed_tp.hf.tensors import SHARED
from mindspeed_tp.hf.transforms import SAME

QWEN2_MOE_MODULES = experts.MODULES | experts.shared("mlp.shared_expert")
QWEN2_MOE_MODULES[f"{SHARED}gate_weight"] = ("mlp.shared_expert_gate.weight", SAME)


def _qwen2(config: Config, sizes: ModelSizes) -> Settings:
    return llama.shaped(config) | windows.by_layer_type(config, sizes) | {"add_qkv_bias": True}


def _qwen3(config: Config, sizes: ModelSizes) -> Settings:
    config.require("attention_bias", False)
    return llama.shaped(config) | windows.by_layer_type(config, sizes) | {"qk_layernorm": True}


def _with_router(config: Config, sizes: ModelSizes) -> Settings:
    router = experts.softmax_router(config, sizes, config.switch("norm_topk_prob"))
    return llama.shaped(config) | router


def _qwen2_moe(config: Config, sizes: ModelSizes) -> Settings:
    config.size("shared_expert_intermediate_size")  # Megatron has no gate without that expert.
    own = {"add_qkv_bias": config.switch("qkv_bias", True), "moe_shared_expert_gate": True}
    return _with_router(config, sizes) | windows.by_layer_type(config, sizes) | own


def _qwen3_moe(config: Config, sizes: ModelSizes) -> Settings:
    config.require("attention_bias", False)
    config.ignore("use_sliding_window")  # If it is off, transformers clears sliding_window.
    kind = "sliding_attention" if config["sliding_window"] else "full_attention"
    config.require("layer_types", None, [kind] * sizes.layers)  # Only the KV cache reads it.
    return _with_router(config, sizes) | windows.on_all_layers(config) | {"qk_layernorm": True}


QWEN2 = Family("Qwen2, Qwen2.5", "Qwen2ForCausalLM", _qwen2, llama.MODULES)
QWEN3 = Family("Qwen3", "Qwen3ForCausalLM", _qwen3, llama.MODULES)
QWEN2_MOE = Family(
    "Qwen2-MoE", "Qwen2MoeForCausalLM", _qwen2_moe, QWEN2_MOE_MODULES, experts.per_expert()
)
QWEN3_MOE = Family(
    "Qwen3-MoE", "Qwen3MoeForCausalLM", _qwen3_moe, experts.MODULES, experts.per_expert()
)
