"""GPT-2, and what the families that are shaped like it share."""

from __future__ import annotations

from typing import Any

from mindspeed_tp.extras import Extras
from mindspeed_tp.hf.architecture import Architecture
from mindspeed_tp.hf.config_reader import ConfigReader, refusal
from mindspeed_tp.hf.families.family import ATTENTION, MLP, Family
from mindspeed_tp.hf.transforms import (
    SAME,
    TRANSPOSED,
    TRANSPOSED_QKV,
)
from mindspeed_tp.layout import ModelShape

_TANH_GELUS = ("gelu_new", "gelu_pytorch_tanh", "gelu_fast")


_MODULES = {
    "embedding.word_embeddings.": ("wte", SAME),
    "embedding.position_embeddings.": ("wpe", SAME),
    f"{ATTENTION}linear_qkv.layer_norm_": ("ln_1", SAME),
    f"{ATTENTION}linear_qkv.": ("attn.c_attn", TRANSPOSED_QKV),
    f"{ATTENTION}linear_proj.": ("attn.c_proj", TRANSPOSED),
    f"{MLP}linear_fc1.layer_norm_": ("ln_2", SAME),
    f"{MLP}linear_fc1.": ("mlp.c_fc", TRANSPOSED),
    f"{MLP}linear_fc2.": ("mlp.c_proj", TRANSPOSED),
    "decoder.final_layernorm.": ("ln_f", SAME),
}


def gpt_shaped(config: ConfigReader, hidden: int, ffn: int | None, **rest: Any) -> Architecture:
    heads, vocabulary = config.size("n_head"), config.size("vocab_size")
    if hidden % heads:
        raise refusal("n_head", heads, f"a divisor of the hidden size {hidden}")
    return Architecture(
        ModelShape(hidden, heads, heads, hidden // heads, ffn or 4 * hidden, False, vocabulary),
        layers=config.size("n_layer"),
        epsilon=config.fraction("layer_norm_epsilon"),
        tied=bool(config["tie_word_embeddings"]),
        normalization="LayerNorm",
        bias=True,
        **rest,
    )


def _read(config: ConfigReader) -> Architecture:
    config.require("activation_function", "gelu", *_TANH_GELUS)
    config.require("scale_attn_weights", True)
    config.require("scale_attn_by_inverse_layer_idx", False)
    config.require("add_cross_attention", None, False)
    config.require("embd_pdrop", config["resid_pdrop"])  # Megatron has one option for both.
    config.ignore("reorder_and_upcast_attn attention_dropout")  # These only pick a kernel.
    # For the heads of other tasks.
    config.ignore("hidden_dropout summary_activation summary_first_dropout summary_last_dropout")
    config.ignore("summary_proj_to_labels summary_type summary_use_proj")
    return gpt_shaped(
        config,
        config.size("n_embd"),
        config.size("n_inner") if "n_inner" in config else None,
        positions="learned_absolute",
        max_positions=config.size("n_positions"),
        attention_dropout=config.fraction("attn_pdrop"),
        hidden_dropout=config.fraction("resid_pdrop"),
        extras=Extras(tanh_gelu=config["activation_function"] in _TANH_GELUS),
    )


GPT2 = Family("GPT2LMHeadModel", _read, "transformer.", "h", _MODULES)
