"""Llama, and what the families that are shaped like it share."""

from __future__ import annotations

from mindspeed_tp.hf.architecture import Settings
from mindspeed_tp.hf.config import Config
from mindspeed_tp.hf.families import rope
from mindspeed_tp.hf.families.family import Family
from mindspeed_tp.hf.sizes import ModelSizes
from mindspeed_tp.hf.tensors import ATTENTION, MLP
from mindspeed_tp.hf.transforms import GATE_AND_UP, Q_K_AND_V, SAME

MODULES = {
    "embedding.word_embeddings.": ("embed_tokens", SAME),
    "input_layernorm.": ("input_layernorm", SAME),
    f"{ATTENTION}linear_qkv.": ("self_attn.q_proj self_attn.k_proj self_attn.v_proj", Q_K_AND_V),
    f"{ATTENTION}q_layernorm.": ("self_attn.q_norm", SAME),
    f"{ATTENTION}k_layernorm.": ("self_attn.k_norm", SAME),
    f"{ATTENTION}linear_proj.": ("self_attn.o_proj", SAME),
    "pre_mlp_layernorm.": ("post_attention_layernorm", SAME),
    f"{MLP}linear_fc1.": ("mlp.gate_proj mlp.up_proj", GATE_AND_UP),
    f"{MLP}linear_fc2.": ("mlp.down_proj", SAME),
    "decoder.final_layernorm.": ("norm", SAME),
}


def layers(config: Config) -> Settings:
    """Reads a Llama-like layer's options, except for the activation and RoPE."""
    return {
        "add_bias_linear": False,
        "normalization": "RMSNorm",
        "layernorm_epsilon": config.fraction("rms_norm_eps"),
        "max_sequence_length": config.size("max_position_embeddings"),
        "attention_dropout": config.fraction("attention_dropout"),
        "hidden_dropout": 0.0,
    }


def shaped(config: Config, **rope_options: bool) -> Settings:
    """Reads the options that all Llama-like families with SwiGLU have."""
    config.require("hidden_act", "silu")
    return layers(config) | rope.read(rope.parameters(config), **rope_options)


def read(config: Config, sizes: ModelSizes) -> Settings:
    config.require("mlp_bias", config["attention_bias"])  # Megatron has one option for both.
    return shaped(config) | {"add_bias_linear": config.switch("attention_bias")}


LLAMA = Family(
    "Llama", "LlamaForCausalLM", read, MODULES, notes="`attention_bias` and `mlp_bias` must agree"
)
