"""Gemma: Llama with GeGLU, zero-centred norms and a scaled embedding.

Gemma 2 adds norms after attention and the MLP, windows and soft caps. Gemma 3 has norms on queries
and keys in place of the caps, and another RoPE in its windows.
"""

from __future__ import annotations

from mindspeed_tp.hf.architecture import Settings
from mindspeed_tp.hf.config import Config
from mindspeed_tp.hf.families import llama, rope, windows
from mindspeed_tp.hf.families.family import Family
from mindspeed_tp.hf.sizes import ModelSizes
from mindspeed_tp.hf.transforms import SAME

_GEMMA2_MODULES = llama.MODULES | {
    "post_self_attn_layernorm.": ("post_attention_layernorm", SAME),
    "pre_mlp_layernorm.": ("pre_feedforward_layernorm", SAME),
    "post_mlp_layernorm.": ("post_feedforward_layernorm", SAME),
}


def _common(config: Config) -> Settings:
    config.require("attention_bias", False)
    config.require("use_bidirectional_attention", None, False)
    config.require("hidden_activation", None, "gelu_pytorch_tanh")
    own = {"layernorm_zero_centered_gamma": True, "tanh_gelu": True, "scale_embedding": True}
    return llama.layers(config) | own


def _gemma(config: Config, sizes: ModelSizes) -> Settings:
    # The published configs say "gelu", and mean its tanh form.
    config.require("hidden_act", "gelu", "gelu_pytorch_tanh")
    return _common(config) | rope.read(rope.parameters(config))


def _gemma2_and_3(config: Config, sizes: ModelSizes) -> Settings:
    scalar = config.number("query_pre_attn_scalar")
    own = {
        "output_norms": True,
        "softmax_scale": None if scalar == sizes.shape.head_size else scalar**-0.5,
        "final_logit_softcapping": _cap(config, "final_logit_softcapping"),
    }
    return _common(config) | windows.by_layer_type(config, sizes) | own


def _cap(config: Config, key: str) -> float | None:
    return None if config[key] is None else config.number(key)


def _gemma2(config: Config, sizes: ModelSizes) -> Settings:
    cap = {"attn_logit_softcapping": _cap(config, "attn_logit_softcapping")}
    return _gemma2_and_3(config, sizes) | rope.read(rope.parameters(config)) | cap


def _gemma3(config: Config, sizes: ModelSizes) -> Settings:
    config.require("attn_logit_softcapping", None)  # transformers does not apply it here.
    both = config.table("rope_parameters")
    full, local = both.table("full_attention"), both.table("sliding_attention")
    settings = _gemma2_and_3(config, sizes) | rope.read(full) | {"qk_layernorm": True}
    if any(windows.sliding_layers(config, sizes)) and local.values != full.values:
        rope.kind_of(full, "default", "linear")
        rope.kind_of(local, "default")
        settings["local_rotary_base"] = rope.read(local)["rotary_base"]
    return settings


GEMMA = Family("Gemma", "GemmaForCausalLM", _gemma, llama.MODULES)
GEMMA2 = Family(
    "Gemma 2",
    "Gemma2ForCausalLM",
    _gemma2,
    _GEMMA2_MODULES,
    notes="No fused kernel caps attention's logits, so attention is slower",
)
GEMMA3 = Family(
    "Gemma 3",
    "Gemma3ForCausalLM",
    _gemma3,
    _GEMMA2_MODULES,
    notes="Also the language model of `gemma3`, which is exported as this type, without vision",
)
