"""Llama, and what the families that are shaped like it share."""

from __future__ import annotations

from typing import Any

from mindspeed_tp.extras import Extras
from mindspeed_tp.hf.architecture import Architecture
from mindspeed_tp.hf.config_reader import ConfigReader, positive_number, refusal
from mindspeed_tp.hf.families.family import ATTENTION, MLP, Family
from mindspeed_tp.hf.transforms import (
    GATE_AND_UP,
    Q_K_AND_V,
    SAME,
)
from mindspeed_tp.layout import ModelShape

_LLAMA3_FIELDS = (
    "factor",
    "low_freq_factor",
    "high_freq_factor",
    "original_max_position_embeddings",
)
_LLAMA3_IN_MEGATRON = (8, 1, 4, 8192)

MODULES = {
    "embedding.word_embeddings.": ("embed_tokens", SAME),
    f"{ATTENTION}linear_qkv.layer_norm_": ("input_layernorm", SAME),
    f"{ATTENTION}linear_qkv.": ("self_attn.q_proj self_attn.k_proj self_attn.v_proj", Q_K_AND_V),
    f"{ATTENTION}q_layernorm.": ("self_attn.q_norm", SAME),
    f"{ATTENTION}k_layernorm.": ("self_attn.k_norm", SAME),
    f"{ATTENTION}linear_proj.": ("self_attn.o_proj", SAME),
    f"{MLP}linear_fc1.layer_norm_": ("post_attention_layernorm", SAME),
    f"{MLP}linear_fc1.": ("mlp.gate_proj mlp.up_proj", GATE_AND_UP),
    f"{MLP}linear_fc2.": ("mlp.down_proj", SAME),
    "decoder.final_layernorm.": ("norm", SAME),
}


def llama_shaped(config: ConfigReader, *activations: str, **differences: Any) -> Architecture:
    config.require("hidden_act", *activations or ("silu",))
    hidden, heads = config.size("hidden_size"), config.size("num_attention_heads")
    groups = config.size("num_key_value_heads")
    if heads % groups:
        raise refusal("num_key_value_heads", groups, f"a divisor of its {heads} heads")
    if "head_dim" not in config and hidden < heads:
        raise refusal("hidden_size", hidden, f"one from its {heads} heads up")
    shape = ModelShape(
        hidden=hidden,
        heads=heads,
        groups=groups,
        head_size=config.size("head_dim") if "head_dim" in config else hidden // heads,
        ffn=config.size("intermediate_size"),
        gated=True,
        vocabulary=config.size("vocab_size"),
    )
    return Architecture(
        shape,
        layers=config.size("num_hidden_layers"),
        max_positions=config.size("max_position_embeddings"),
        epsilon=config.fraction("rms_norm_eps"),
        tied=bool(config["tie_word_embeddings"]),
        attention_dropout=config.fraction("attention_dropout"),
        **_rope(config, partial=differences.get("rotary_interleaved", False)) | differences,
    )


def _rope(config: ConfigReader, partial: bool) -> dict[str, Any]:
    """`partial` says whether the family can leave a part of each head unrotated."""
    # transformers 5 keeps all of this in rope_parameters; 4 has it in three fields.
    older = {
        name: config[name] for name in ("rope_theta", "partial_rotary_factor") if name in config
    }
    scaling, parameters = config["rope_scaling"], config["rope_parameters"]
    rope = older | (parameters or scaling or {})
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind not in ("default", "llama3"):
        raise refusal("rope_type", kind, "'default' or 'llama3'")
    base = positive_number("rope_theta", rope.get("rope_theta"))
    if base % 1:
        raise refusal("rope_theta", base, "a whole number")
    percent, llama3 = 1.0, None
    if partial or kind == "llama3":  # Elsewhere transformers ignores it.
        percent = positive_number("partial_rotary_factor", rope.get("partial_rotary_factor", 1.0))
    if percent > 1 or (percent < 1 and not partial):
        raise refusal("partial_rotary_factor", percent, "up to 1.0" if partial else "1.0")
    if kind == "llama3":
        llama3 = tuple(positive_number(name, rope.get(name)) for name in _LLAMA3_FIELDS)
    built_in = llama3 == _LLAMA3_IN_MEGATRON
    return {
        "rotary_base": int(base),
        "rotary_percent": percent,
        "rope_scaling": built_in,
        "extras": Extras(llama3_rope=None if built_in else llama3),
    }


def _read(config: ConfigReader) -> Architecture:
    config.require("mlp_bias", config["attention_bias"])  # Megatron has one option for both.
    return llama_shaped(config, bias=config["attention_bias"])


LLAMA = Family("LlamaForCausalLM", _read, "model.", "layers", MODULES)
