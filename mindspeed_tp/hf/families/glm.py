"""GLM: Llama with interleaved RoPE on a part of each head, and a fused gate and up."""

from __future__ import annotations

from mindspeed_tp.hf.architecture import Architecture
from mindspeed_tp.hf.config_reader import ConfigReader
from mindspeed_tp.hf.families.family import MLP, Family
from mindspeed_tp.hf.families.llama import MODULES, llama_shaped
from mindspeed_tp.hf.transforms import (
    SAME,
)

_MODULES = MODULES | {f"{MLP}linear_fc1.": ("mlp.gate_up_proj", SAME)}


def _read(config: ConfigReader) -> Architecture:
    return llama_shaped(config, qkv_bias=config["attention_bias"], rotary_interleaved=True)


GLM = Family("GlmForCausalLM", _read, "model.", "layers", _MODULES)
