"""BLOOM: GPT-2 with ALiBi, and a norm after the embedding."""

from __future__ import annotations

from mindspeed_tp.extras import Extras
from mindspeed_tp.hf.architecture import Architecture
from mindspeed_tp.hf.config_reader import ConfigReader
from mindspeed_tp.hf.families.family import ATTENTION, MLP, Family
from mindspeed_tp.hf.families.gpt2 import gpt_shaped
from mindspeed_tp.hf.transforms import (
    SAME,
)

_MODULES = {
    "embedding.word_embeddings.": ("word_embeddings", SAME),
    "embedding.finish.norm.": ("word_embeddings_layernorm", SAME),
    f"{ATTENTION}linear_qkv.layer_norm_": ("input_layernorm", SAME),
    f"{ATTENTION}linear_qkv.": ("self_attention.query_key_value", SAME),
    f"{ATTENTION}linear_proj.": ("self_attention.dense", SAME),
    f"{MLP}linear_fc1.layer_norm_": ("post_attention_layernorm", SAME),
    f"{MLP}linear_fc1.": ("mlp.dense_h_to_4h", SAME),
    f"{MLP}linear_fc2.": ("mlp.dense_4h_to_h", SAME),
    "decoder.final_layernorm.": ("ln_f", SAME),
}


def _read(config: ConfigReader) -> Architecture:
    config.require("apply_residual_connection_post_layernorm", False)
    if config["slow_but_exact"]:  # transformers then leaves out two biases in each layer.
        config.require("pretraining_tp", 1)
    # Megatron wants a limit, though ALiBi has none. Some configs note the length of their training.
    length = config.written.get("seq_length")
    return gpt_shaped(
        config,
        config.size("hidden_size"),
        None,
        positions="none",
        max_positions=length if type(length) is int and length > 0 else 2048,
        attention_dropout=config.fraction("attention_dropout"),
        hidden_dropout=config.fraction("hidden_dropout"),
        extras=Extras(tanh_gelu=True, alibi=True, embedding_norm=True),
    )


BLOOM = Family("BloomForCausalLM", _read, "transformer.", "h", _MODULES)
