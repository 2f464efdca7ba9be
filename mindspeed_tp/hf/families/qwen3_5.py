"""Qwen3-Next and Qwen3.5: Gated DeltaNet in most layers, and gated attention in the others."""

from __future__ import annotations

from dataclasses import replace

from mindspeed_tp.hf.architecture import Settings
from mindspeed_tp.hf.config import Config
from mindspeed_tp.hf.families import experts, llama, qwen
from mindspeed_tp.hf.families.family import Family, Mtp, Sources
from mindspeed_tp.hf.sizes import ModelSizes
from mindspeed_tp.hf.tensors import ATTENTION
from mindspeed_tp.hf.transforms import (
    GATED_Q_K_AND_V,
    MINUS_ONE,
    QKV_Z_B_AND_A,
    QKVZ_AND_BA,
    SAME,
    Transform,
)

_MTP = Mtp(
    {
        "enorm": "mtp.pre_fc_norm_embedding",
        "hnorm": "mtp.pre_fc_norm_hidden",
        "eh_proj": "mtp.fc",
        "final_layernorm": "mtp.norm",
    }
)


def _modules(projections: str, transform: Transform) -> Sources:
    qkv, _ = llama.MODULES[f"{ATTENTION}linear_qkv."]
    in_proj = " ".join(f"linear_attn.in_proj_{each}" for each in projections.split())
    same = ("conv1d.weight", "A_log", "dt_bias", "out_proj.weight")
    return {
        **qwen.QWEN2_MOE_MODULES,
        **{ATTENTION + name: (f"linear_attn.{name}", SAME) for name in same},
        f"{ATTENTION}linear_qkv.": (qkv, GATED_Q_K_AND_V),
        f"{ATTENTION}in_proj.": (in_proj, transform),
        f"{ATTENTION}out_norm.": ("linear_attn.norm", MINUS_ONE),
    }


def _dense(config: Config, sizes: ModelSizes) -> Settings:
    config.require("attention_bias", False)
    # Qwen3.5's RoPE has three axes, but a text's positions are equal along all of them.
    own = {"qk_layernorm": True, "layernorm_zero_centered_gamma": True}
    return llama.shaped(config, partial=True) | own


def _with_experts(config: Config, sizes: ModelSizes, normalises: bool = True) -> Settings:
    config.size("shared_expert_intermediate_size")  # Megatron has no gate without that expert.
    router = experts.softmax_router(config, sizes, normalises)
    return _dense(config, sizes) | router | {"moe_shared_expert_gate": True}


def _experts_only(config: Config, sizes: ModelSizes) -> Settings:
    config.ignore("intermediate_size")
    return _with_experts(config, sizes)


def _next(config: Config, sizes: ModelSizes) -> Settings:
    return _with_experts(config, sizes, config.switch("norm_topk_prob"))


QWEN3_NEXT = Family(
    "Qwen3-Next",
    "Qwen3NextForCausalLM",
    _next,
    _modules("qkvz ba", QKVZ_AND_BA),
    experts.per_expert(),
    mtp=_MTP,
)
QWEN3_5 = Family(
    "Qwen3.5",
    "Qwen3_5ForCausalLM",
    _dense,
    _modules("qkv z b a", QKV_Z_B_AND_A),
    other_base="model.language_model.",
    mtp=replace(_MTP, key="mtp_num_hidden_layers"),
    notes="Also the language model of `qwen3_5`, which is exported as this type, without vision",
)
QWEN3_5_MOE = replace(
    QWEN3_5,
    title="Qwen3.5-MoE",
    model_class="Qwen3_5MoeForCausalLM",
    read=_experts_only,
    per_expert=experts.per_expert(),
    notes="Also the language model of `qwen3_5_moe`, likewise",
)
