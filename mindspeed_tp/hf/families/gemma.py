"""Gemma: Llama with GeGLU, zero-centred norms and a scaled embedding."""

from __future__ import annotations

from dataclasses import replace

from mindspeed_tp.hf.architecture import Architecture
from mindspeed_tp.hf.config_reader import ConfigReader
from mindspeed_tp.hf.families.family import Family
from mindspeed_tp.hf.families.llama import MODULES, llama_shaped


def _read(config: ConfigReader) -> Architecture:
    config.require("attention_bias", False)
    config.require("use_bidirectional_attention", None, False)
    config.require("hidden_activation", None, "gelu_pytorch_tanh")
    # The published configs say "gelu", and mean its tanh form.
    model = llama_shaped(config, "gelu", "gelu_pytorch_tanh", zero_centered_norm=True)
    return replace(model, extras=replace(model.extras, tanh_gelu=True, scale_embedding=True))


GEMMA = Family("GemmaForCausalLM", _read, "model.", "layers", MODULES)
