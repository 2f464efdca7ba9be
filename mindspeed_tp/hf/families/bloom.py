"""BLOOM: GPT-2 with ALiBi, and a norm after the embedding."""

from __future__ import annotations

from mindspeed_tp.hf.architecture import Settings
from mindspeed_tp.hf.config import Config
from mindspeed_tp.hf.families import gpt2
from mindspeed_tp.hf.families.family import Family
from mindspeed_tp.hf.sizes import ModelSizes
from mindspeed_tp.hf.tensors import ATTENTION, MLP
from mindspeed_tp.hf.transforms import SAME

_MODULES = {
    "embedding.word_embeddings.": ("word_embeddings", SAME),
    "embedding.finish.norm.": ("word_embeddings_layernorm", SAME),
    "input_layernorm.": ("input_layernorm", SAME),
    f"{ATTENTION}linear_qkv.": ("self_attention.query_key_value", SAME),
    f"{ATTENTION}linear_proj.": ("self_attention.dense", SAME),
    "pre_mlp_layernorm.": ("post_attention_layernorm", SAME),
    f"{MLP}linear_fc1.": ("mlp.dense_h_to_4h", SAME),
    f"{MLP}linear_fc2.": ("mlp.dense_4h_to_h", SAME),
    "decoder.final_layernorm.": ("ln_f", SAME),
}


def _read(config: Config, sizes: ModelSizes) -> Settings:
    config.require("apply_residual_connection_post_layernorm", False)
    if config["slow_but_exact"]:  # transformers then leaves out two biases in each layer.
        config.require("pretraining_tp", 1)
    # Megatron wants a limit, though ALiBi has none. Some configs note the length of their training.
    length = config.as_written()["seq_length"]
    return gpt2.shaped(config, sizes) | {
        "position_embedding_type": "none",
        "max_sequence_length": length if type(length) is int and length > 0 else 2048,
        "attention_dropout": config.fraction("attention_dropout"),
        "hidden_dropout": config.fraction("hidden_dropout"),
        "tanh_gelu": True,
        "alibi": True,
        "embedding_norm": True,
    }


BLOOM = Family(
    "Bloom",
    "BloomForCausalLM",
    _read,
    _MODULES,
    base="transformer.",
    layer="h",
    notes="`seq_length`, or else 2048, becomes `--max-position-embeddings`",
)
