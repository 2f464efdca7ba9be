"""Qwen2 adds a QKV bias to Llama, and Qwen3 norms on queries and keys."""

from __future__ import annotations

from mindspeed_tp.hf.architecture import Settings
from mindspeed_tp.hf.config import Config
from mindspeed_tp.hf.families import llama, windows
from mindspeed_tp.hf.families.family import Family
from mindspeed_tp.hf.sizes import ModelSizes


def _qwen2(config: Config, sizes: ModelSizes) -> Settings:
    return llama.shaped(config) | windows.by_layer_type(config, sizes) | {"add_qkv_bias": True}


def _qwen3(config: Config, sizes: ModelSizes) -> Settings:
    config.require("attention_bias", False)
    return llama.shaped(config) | windows.by_layer_type(config, sizes) | {"qk_layernorm": True}


QWEN2 = Family("Qwen2, Qwen2.5", "Qwen2ForCausalLM", _qwen2, llama.MODULES)
QWEN3 = Family("Qwen3", "Qwen3ForCausalLM", _qwen3, llama.MODULES)
