"""The model families: for each, a table of names and transforms, and how to read its config."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from mindspeed_tp.checkpoint.architecture import LAYERS, Architecture
from mindspeed_tp.checkpoint.config_reader import ConfigReader, refusal
from mindspeed_tp.checkpoint.transforms import (
    GATE_AND_UP,
    Q_K_AND_V,
    SAME,
    TRANSPOSED,
    TRANSPOSED_QKV,
    Transform,
)
from mindspeed_tp.extras import Extras
from mindspeed_tp.layout import ModelShape

ATTENTION, MLP = f"{LAYERS}self_attention.", f"{LAYERS}mlp."
_LLAMA3_FIELDS = (
    "factor",
    "low_freq_factor",
    "high_freq_factor",
    "original_max_position_embeddings",
)
_LLAMA3_IN_MEGATRON = (8, 1, 4, 8192)
_TANH_GELUS = ("gelu_new", "gelu_pytorch_tanh", "gelu_fast")


@dataclass(frozen=True)
class Family:
    model_class: str
    read: Callable[[ConfigReader], Architecture]
    #: What the names start with, but for `lm_head`. Some published files leave it out.
    base: str
    layer: str
    #: For the stem of each checkpoint key: the modules that it is made from, and how.
    modules: dict[str, tuple[str, Transform]]


def _llama_shaped(config: ConfigReader, *activations: str, **differences: Any) -> Architecture:
    config.require("hidden_act", *activations or ("silu",))
    config.require("rope_interleaved", None, False)
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    shape = ModelShape(
        hidden=hidden,
        heads=heads,
        groups=config["num_key_value_heads"] or heads,
        head_size=config["head_dim"] or hidden // heads,
        ffn=config["intermediate_size"],
        gated=True,
        vocabulary=config["vocab_size"],
    )
    return Architecture(
        shape,
        layers=config["num_hidden_layers"],
        max_positions=config["max_position_embeddings"],
        epsilon=config["rms_norm_eps"],
        tied=bool(config["tie_word_embeddings"]),
        attention_dropout=config["attention_dropout"],
        **_rope(config, partial=differences.get("rotary_interleaved", False)) | differences,
    )


def _rope(config: ConfigReader, partial: bool) -> dict[str, Any]:
    # transformers 5 keeps all of this in rope_parameters; 4 has it in three fields.
    older = {name: config[name] for name in ("rope_theta", "partial_rotary_factor")}
    scaling, parameters = config["rope_scaling"], config["rope_parameters"]
    rope = older | (parameters or scaling or {})
    base, percent = rope.pop("rope_theta"), rope.pop("partial_rotary_factor") or 1.0
    kind = rope.pop("rope_type", None) or rope.get("type") or "default"
    if kind not in ("default", "llama3"):
        raise refusal("rope_type", kind, "'default' or 'llama3'")
    llama3 = tuple(rope.pop(name) for name in _LLAMA3_FIELDS) if kind == "llama3" else None
    for name in rope.keys() - {"type"}:
        raise refusal(f"RoPE's {name}", rope[name], "leaving it out")
    if base % 1:
        raise refusal("rope_theta", base, "a whole number")
    if percent != 1 and not partial:
        raise refusal("partial_rotary_factor", percent, "1.0")
    built_in = llama3 == _LLAMA3_IN_MEGATRON
    return {
        "rotary_base": int(base),
        "rotary_percent": percent,
        "rope_scaling": built_in,
        "extras": Extras(llama3_rope=None if built_in else llama3),
    }


def _llama(config: ConfigReader) -> Architecture:
    config.require("mlp_bias", config["attention_bias"])  # Megatron has one option for both.
    return _llama_shaped(config, bias=config["attention_bias"])


def _mistral(config: ConfigReader) -> Architecture:
    return _llama_shaped(config, window=config["sliding_window"])


def _qwen(config: ConfigReader, **differences: Any) -> Architecture:
    config.require("use_sliding_window", False)
    config.require("use_mrope", None, False)
    config.require("layer_types", None, ["full_attention"] * config["num_hidden_layers"])
    config.ignore("sliding_window max_window_layers")
    return _llama_shaped(config, **differences)


def _qwen3(config: ConfigReader) -> Architecture:
    config.require("attention_bias", False)
    return _qwen(config, qk_norm=True)


def _gemma(config: ConfigReader) -> Architecture:
    config.require("attention_bias", False)
    config.require("use_bidirectional_attention", None, False)
    config.require("hidden_activation", None, "gelu_pytorch_tanh")
    # The published configs say "gelu", and mean its tanh form.
    model = _llama_shaped(config, "gelu", "gelu_pytorch_tanh", zero_centered_norm=True)
    return replace(model, extras=replace(model.extras, tanh_gelu=True, scale_embedding=True))


def _glm(config: ConfigReader) -> Architecture:
    return _llama_shaped(config, qkv_bias=config["attention_bias"], rotary_interleaved=True)


def _gpt_shaped(config: ConfigReader, hidden: int, ffn: int | None, **rest: Any) -> Architecture:
    heads = config["n_head"]
    return Architecture(
        ModelShape(
            hidden, heads, heads, hidden // heads, ffn or 4 * hidden, False, config["vocab_size"]
        ),
        layers=config["n_layer"],
        epsilon=config["layer_norm_epsilon"],
        tied=bool(config["tie_word_embeddings"]),
        normalization="LayerNorm",
        bias=True,
        **rest,
    )


def _gpt2(config: ConfigReader) -> Architecture:
    config.require("activation_function", "gelu", *_TANH_GELUS)
    config.require("scale_attn_weights", True)
    config.require("scale_attn_by_inverse_layer_idx", False)
    config.require("add_cross_attention", None, False)
    config.require("embd_pdrop", config["resid_pdrop"])  # Megatron has one option for both.
    config.ignore("n_ctx reorder_and_upcast_attn summary_activation summary_first_dropout")
    config.ignore("summary_proj_to_labels summary_type summary_use_proj")
    config.ignore("n_special predict_special_tokens")
    return _gpt_shaped(
        config,
        config["n_embd"],
        config["n_inner"],
        positions="learned_absolute",
        max_positions=config["n_positions"],
        attention_dropout=config["attn_pdrop"],
        hidden_dropout=config["resid_pdrop"],
        extras=Extras(tanh_gelu=config["activation_function"] in _TANH_GELUS),
    )


def _bloom(config: ConfigReader) -> Architecture:
    config.require("apply_residual_connection_post_layernorm", False)
    config.require("n_inner", None)
    # Other names for sizes, and what its own training left behind.
    config.ignore("n_embed num_attention_heads attention_softmax_in_fp32 bias_dropout_fusion")
    config.ignore(
        "masked_softmax_fusion offset_alibi skip_bias_add skip_bias_add_qkv slow_but_exact"
    )
    return _gpt_shaped(
        config,
        config["hidden_size"],
        None,
        positions="none",
        max_positions=config["seq_length"] or 2048,
        attention_dropout=config["attention_dropout"],
        hidden_dropout=config["hidden_dropout"],
        extras=Extras(tanh_gelu=True, alibi=True, embedding_norm=True),
    )


_LLAMA = {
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
_GLM = _LLAMA | {f"{MLP}linear_fc1.": ("mlp.gate_up_proj", SAME)}
_GPT2 = {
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
_BLOOM = {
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

#: By `model_type`.
FAMILIES = {
    "llama": Family("LlamaForCausalLM", _llama, "model.", "layers", _LLAMA),
    "mistral": Family("MistralForCausalLM", _mistral, "model.", "layers", _LLAMA),
    "qwen2": Family(
        "Qwen2ForCausalLM", lambda c: _qwen(c, qkv_bias=True), "model.", "layers", _LLAMA
    ),
    "qwen3": Family("Qwen3ForCausalLM", _qwen3, "model.", "layers", _LLAMA),
    "gemma": Family("GemmaForCausalLM", _gemma, "model.", "layers", _LLAMA),
    "glm": Family("GlmForCausalLM", _glm, "model.", "layers", _GLM),
    "gpt2": Family("GPT2LMHeadModel", _gpt2, "transformer.", "h", _GPT2),
    "bloom": Family("BloomForCausalLM", _bloom, "transformer.", "h", _BLOOM),
}
