"""Qwen's mixtures of experts. Qwen2-MoE also has a shared expert, with a gate of its own."""

from __future__ import annotations

from mindspeed_tp.hf.architecture import Settings
from mindspeed_tp.hf.config import Config
from mindspeed_tp.hf.families import experts, llama, windows
from mindspeed_tp.hf.families.family import Family
from mindspeed_tp.hf.sizes import ModelSizes
from mindspeed_tp.hf.tensors import SHARED
from mindspeed_tp.hf.transforms import SAME

_QWEN2_MODULES = experts.MODULES | experts.shared("mlp.shared_expert")
_QWEN2_MODULES[f"{SHARED}gate_weight"] = ("mlp.shared_expert_gate.weight", SAME)


def _common(config: Config, sizes: ModelSizes) -> Settings:
    router = experts.softmax_router(config, sizes, config.switch("norm_topk_prob"))
    return llama.shaped(config) | router


def _qwen2(config: Config, sizes: ModelSizes) -> Settings:
    config.size("shared_expert_intermediate_size")  # Megatron has no gate without that expert.
    own = {"add_qkv_bias": config.switch("qkv_bias", True), "moe_shared_expert_gate": True}
    return _common(config, sizes) | windows.by_layer_type(config, sizes) | own


def _qwen3(config: Config, sizes: ModelSizes) -> Settings:
    config.require("attention_bias", False)
    config.ignore("use_sliding_window")  # If it is off, transformers clears sliding_window.
    kind = "sliding_attention" if config["sliding_window"] else "full_attention"
    config.require("layer_types", None, [kind] * sizes.layers)  # Only the KV cache reads it.
    return _common(config, sizes) | windows.on_all_layers(config) | {"qk_layernorm": True}


QWEN2_MOE = Family("Qwen2-MoE", "Qwen2MoeForCausalLM", _qwen2, _QWEN2_MODULES, experts.per_expert())
QWEN3_MOE = Family(
    "Qwen3-MoE", "Qwen3MoeForCausalLM", _qwen3, experts.MODULES, experts.per_expert()
)
