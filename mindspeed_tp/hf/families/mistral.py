"""Mistral: Llama with a sliding window."""

from __future__ import annotations

from mindspeed_tp.hf.architecture import Architecture
from mindspeed_tp.hf.config_reader import ConfigReader
from mindspeed_tp.hf.families.family import Family
from mindspeed_tp.hf.families.llama import MODULES, llama_shaped


def _read(config: ConfigReader) -> Architecture:
    window = None if config["sliding_window"] is None else config.size("sliding_window")
    return llama_shaped(config, window=window)


MISTRAL = Family("MistralForCausalLM", _read, "model.", "layers", MODULES)
