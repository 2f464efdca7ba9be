"""Qwen2 adds a QKV bias to Llama, and Qwen3 norms on queries and keys."""

from __future__ import annotations

from typing import Any

from mindspeed_tp.hf.architecture import Architecture
from mindspeed_tp.hf.config_reader import ConfigReader
from mindspeed_tp.hf.families.family import Family
from mindspeed_tp.hf.families.llama import MODULES, llama_shaped


def _qwen(config: ConfigReader, **differences: Any) -> Architecture:
    config.require("use_sliding_window", False)
    config.require("layer_types", None, ["full_attention"] * config.size("num_hidden_layers"))
    config.ignore("sliding_window max_window_layers")
    return llama_shaped(config, **differences)


def _qwen2(config: ConfigReader) -> Architecture:
    return _qwen(config, qkv_bias=True)


def _qwen3(config: ConfigReader) -> Architecture:
    config.require("attention_bias", False)
    return _qwen(config, qk_norm=True)


QWEN2 = Family("Qwen2ForCausalLM", _qwen2, "model.", "layers", MODULES)
QWEN3 = Family("Qwen3ForCausalLM", _qwen3, "model.", "layers", MODULES)
