"""How `transformers` reads the model types that have experts, and perhaps latent attention."""

from __future__ import annotations

from functools import partial

from mindspeed_tp.hf.config import Config
from mindspeed_tp.hf.sizes.dense import SizeKeys
from mindspeed_tp.hf.sizes.model import ModelSizes

_TOP_K = "num_experts_per_tok"


def _in_every_layer(config: Config, model: ModelSizes) -> ModelSizes:
    number = config.size("num_local_experts", "num_experts")
    return model.with_experts(
        number, model.shape.ffn, None, [1] * model.layers, config.size(_TOP_K)
    )


def _qwen(config: Config, model: ModelSizes, has_shared: bool) -> ModelSizes:
    every, dense = config.size("decoder_sparse_step", default=1), config.layers("mlp_only_layers")
    return model.with_experts(
        number=config.size("num_experts", "num_local_experts"),
        width=config.size("moe_intermediate_size"),
        shared_width=config.count("shared_expert_intermediate_size") if has_shared else None,
        kinds=((n + 1) % every == 0 and n not in dense for n in range(model.layers)),
        top_k=config.size(_TOP_K),
    )


def _after_dense_layers(config: Config, model: ModelSizes) -> ModelSizes:
    config.as_written().require("moe_layer_freq", 1, None)  # Only their own code obeys it.
    if config["num_nextn_predict_layers"]:
        model = model.assuming("The layers of num_nextn_predict_layers are not trained.")
    if not config.gives(_TOP_K):
        model = model.assuming(f"A token visits 2 experts, since {_TOP_K} does not say.")
    width, dense = config.size("moe_intermediate_size"), config.count("first_k_dense_replace")
    return model.with_experts(
        number=config.size("n_routed_experts", "num_local_experts", "num_experts"),
        width=width,
        shared_width=width * config.count("n_shared_experts"),
        kinds=(n >= dense for n in range(model.layers)),
        top_k=config.size(_TOP_K, default=2),
    )


def _deepseek(config: Config, model: ModelSizes) -> ModelSizes:
    config = config.with_defaults({"q_lora_rank": 1536})
    model = model.with_latent_attention(
        query_rank=config.size_or_null("q_lora_rank"),
        kv_rank=config.size("kv_lora_rank"),
        plain=config.size("qk_nope_head_dim"),
        rotary=config.size("qk_rope_head_dim"),
        value=config.size("v_head_dim"),
    )
    return _after_dense_layers(config, model)


_DEEPSEEK = SizeKeys(groups=(), head_size=(), correct=_deepseek)

EXPERT_FAMILIES = {
    "deepseek_v2": _DEEPSEEK,
    "deepseek_v3": _DEEPSEEK,
    "glm4_moe": SizeKeys(default_groups=8, correct=_after_dense_layers),
    "gpt_oss": SizeKeys(default_groups=8, default_head_size=64, correct=_in_every_layer),
    "kimi_k2": _DEEPSEEK,
    "mixtral": SizeKeys(default_groups=8, correct=_in_every_layer),
    "olmoe": SizeKeys(correct=_in_every_layer),
    "qwen2_moe": SizeKeys(default_groups=16, correct=partial(_qwen, has_shared=True)),
    "qwen3_moe": SizeKeys(default_groups=4, correct=partial(_qwen, has_shared=False)),
}
