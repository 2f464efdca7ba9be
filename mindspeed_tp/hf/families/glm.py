"""GLM rotates only a part of each head. GLM-4 adds norms after attention and the MLP."""

from __future__ import annotations

from mindspeed_tp.hf.architecture import Settings
from mindspeed_tp.hf.config import Config
from mindspeed_tp.hf.families import deepseek, experts, llama
from mindspeed_tp.hf.families.family import Family
from mindspeed_tp.hf.sizes import ModelSizes
from mindspeed_tp.hf.tensors import MLP
from mindspeed_tp.hf.transforms import SAME

_MODULES = llama.MODULES | {
    f"{MLP}linear_fc1.": ("mlp.gate_up_proj", SAME),
    "post_self_attn_layernorm.": ("post_self_attn_layernorm", SAME),
    "post_mlp_layernorm.": ("post_mlp_layernorm", SAME),
}


def _glm(config: Config, sizes: ModelSizes) -> Settings:
    bias = {"add_qkv_bias": config.switch("attention_bias", True)}
    return llama.shaped(config, partial=True, interleaved=True) | bias


def _glm4(config: Config, sizes: ModelSizes) -> Settings:
    return _glm(config, sizes) | {"output_norms": True}


def _glm4_moe(config: Config, sizes: ModelSizes) -> Settings:
    own = {
        "add_qkv_bias": config.switch("attention_bias"),
        "qk_layernorm": config.switch("use_qk_norm"),
    }
    return llama.shaped(config, partial=True) | experts.sigmoid_router(config, sizes) | own


GLM = Family("GLM", "GlmForCausalLM", _glm, _MODULES)
GLM4 = Family("GLM-4", "Glm4ForCausalLM", _glm4, _MODULES)
GLM4_MOE = Family(
    "GLM-4.5 and later MoE",
    "Glm4MoeForCausalLM",
    _glm4_moe,
    experts.MODULES | experts.shared("mlp.shared_experts"),
    experts.per_expert(),
    mtp=deepseek.MTP,
)
