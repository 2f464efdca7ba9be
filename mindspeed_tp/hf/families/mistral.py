"""Mistral is Llama with a sliding window, and Mixtral adds experts."""

from __future__ import annotations

from mindspeed_tp.hf.architecture import Settings
from mindspeed_tp.hf.config import Config
from mindspeed_tp.hf.families import experts, llama, windows
from mindspeed_tp.hf.families.family import Family
from mindspeed_tp.hf.sizes import ModelSizes


def _mistral(config: Config, sizes: ModelSizes) -> Settings:
    return llama.shaped(config) | windows.on_all_layers(config)


def _mixtral(config: Config, sizes: ModelSizes) -> Settings:
    config.require("router_jitter_noise", 0)  # Megatron's jitter does not reach the experts.
    return _mistral(config, sizes) | experts.softmax_router(config, sizes, normalises=True)


MISTRAL = Family("Mistral", "MistralForCausalLM", _mistral, llama.MODULES)
MIXTRAL = Family(
    "Mixtral",
    "MixtralForCausalLM",
    _mixtral,
    experts.MODULES,
    experts.per_expert("block_sparse_moe", gate="w1", up="w3", down="w2"),
    notes="Without `router_jitter_noise`",
)
