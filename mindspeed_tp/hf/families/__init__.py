"""The model families: for each, a table of names and transforms, and how to read its config."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from mindspeed_tp.extras import Extras
from mindspeed_tp.hf.architecture import LAYERS, Architecture
from mindspeed_tp.hf.config_reader import ConfigReader, positive_number, refusal
from mindspeed_tp.hf.transforms import (
    GATE_AND_UP,
    Q_K_AND_V,
    SAME,
    TRANSPOSED,
    TRANSPOSED_QKV,
    Transform,
)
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


def _llama(config: ConfigReader) -> Architecture:
    config.require("mlp_bias", config["attention_bias"])  # Megatron has one option for both.
    return _llama_shaped(config, bias=config["attention_bias"])


def _mistral(config: ConfigReader) -> Architecture:
    window = None if config["sliding_window"] is None else config.size("sliding_window")
    return _llama_shaped(config, window=window)


def _qwen(config: ConfigReader, **differences: Any) -> Architecture:
    config.require("use_sliding_window", False)
    config.require("layer_types", None, ["full_attention"] * config.size("num_hidden_layers"))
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


def _gpt2(config: ConfigReader) -> Architecture:
    config.require("activation_function", "gelu", *_TANH_GELUS)
    config.require("scale_attn_weights", True)
    config.require("scale_attn_by_inverse_layer_idx", False)
    config.require("add_cross_attention", None, False)
    config.require("embd_pdrop", config["resid_pdrop"])  # Megatron has one option for both.
    config.ignore("reorder_and_upcast_attn attention_dropout")  # These only pick a kernel.
    # For the heads of other tasks.
    config.ignore("hidden_dropout summary_activation summary_first_dropout summary_last_dropout")
    config.ignore("summary_proj_to_labels summary_type summary_use_proj")
    return _gpt_shaped(
        config,
        config.size("n_embd"),
        config.size("n_inner") if "n_inner" in config else None,
        positions="learned_absolute",
        max_positions=config.size("n_positions"),
        attention_dropout=config.fraction("attn_pdrop"),
        hidden_dropout=config.fraction("resid_pdrop"),
        extras=Extras(tanh_gelu=config["activation_function"] in _TANH_GELUS),
    )


def _bloom(config: ConfigReader) -> Architecture:
    config.require("apply_residual_connection_post_layernorm", False)
    if config["slow_but_exact"]:  # transformers then leaves out two biases in each layer.
        config.require("pretraining_tp", 1)
    # Megatron wants a limit, though ALiBi has none. Some configs note the length of their training.
    length = config.written.get("seq_length")
    return _gpt_shaped(
        config,
        config.size("hidden_size"),
        None,
        positions="none",
        max_positions=length if type(length) is int and length > 0 else 2048,
        attention_dropout=config.fraction("attention_dropout"),
        hidden_dropout=config.fraction("hidden_dropout"),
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
