"""DeepSeek-V3: latent attention, and experts with a sigmoid router."""

from __future__ import annotations

from mindspeed_tp.hf.architecture import Settings
from mindspeed_tp.hf.config import Config
from mindspeed_tp.hf.families import experts, llama, rope
from mindspeed_tp.hf.families.family import Family, Mtp
from mindspeed_tp.hf.sizes import ModelSizes
from mindspeed_tp.hf.tensors import ATTENTION, OUTPUT, WORDS
from mindspeed_tp.hf.transforms import SAME

_LATENT_EPSILON = 1e-6  # transformers hard-codes this for the latents' norms.

_MODULES = {
    **experts.MODULES,
    **experts.shared("mlp.shared_experts"),
    f"{ATTENTION}linear_q_proj.": ("self_attn.q_proj", SAME),
    f"{ATTENTION}linear_q_down_proj.": ("self_attn.q_a_proj", SAME),
    f"{ATTENTION}q_layernorm.": ("self_attn.q_a_layernorm", SAME),
    f"{ATTENTION}linear_q_up_proj.": ("self_attn.q_b_proj", SAME),
    f"{ATTENTION}linear_kv_down_proj.": ("self_attn.kv_a_proj_with_mqa", SAME),
    f"{ATTENTION}kv_layernorm.": ("self_attn.kv_a_layernorm", SAME),
    f"{ATTENTION}linear_kv_up_proj.": ("self_attn.kv_b_proj", SAME),
}
MTP = Mtp(
    {name: f"{{first}}{name}" for name in ("enorm", "hnorm", "eh_proj")}
    | {"final_layernorm": "{last}shared_head.norm"},
    follows_the_layers=True,
    key="num_nextn_predict_layers",
    copies={"embed_tokens.weight": WORDS, "shared_head.head.weight": OUTPUT},
)


def _read(config: Config, sizes: ModelSizes) -> Settings:
    config.require("hidden_act", "silu")
    config.require("attention_bias", False)
    config.require("rope_interleave", True)
    config.require("num_key_value_heads", sizes.shape.heads)
    config.require("head_dim", config["qk_rope_head_dim"], None)
    config.ignore("qk_head_dim")
    # Only the models' remote code reads these two.
    config.as_written().require("scoring_func", "sigmoid", None)
    config.as_written().require("topk_method", "noaux_tc", None)
    settings = llama.layers(config) | rope.read_for_latents(rope.parameters(config))
    if settings["layernorm_epsilon"] != _LATENT_EPSILON:
        settings["latent_norm_epsilon"] = _LATENT_EPSILON
    settings["no_query_norm"] = config["q_lora_rank"] is None
    return settings | experts.sigmoid_router(config, sizes) | {"qk_layernorm": True}


DEEPSEEK_V3 = Family(
    "DeepSeek-V3, Kimi-K2, Moonlight",
    "DeepseekV3ForCausalLM",
    _read,
    _MODULES,
    experts.per_expert(),
    mtp=MTP,
    notes="`kimi_k2` is exported as this type",
)
