"""How `transformers` reads the model types that have experts, and perhaps latent attention."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from mindspeed_tp.cli.plan.config_values import ConfigValues
from mindspeed_tp.cli.plan.families import Family
from mindspeed_tp.cli.plan.model_sizes import ModelSizes

_TOP_K = "num_experts_per_tok"


def _in_every_layer(config: ConfigValues, model: ModelSizes) -> ModelSizes:
    number = config.size("num_local_experts", "num_experts")
    return model.with_experts(number, model.shape.ffn, None, model.layers, config.size(_TOP_K))


def _qwen(config: ConfigValues, model: ModelSizes, has_shared: bool) -> ModelSizes:
    every, dense = config.size("decoder_sparse_step", default=1), config.layers("mlp_only_layers")
    return model.with_experts(
        number=config.size("num_experts", "num_local_experts"),
        width=config.size("moe_intermediate_size"),
        shared_width=config.count("shared_expert_intermediate_size") if has_shared else None,
        layers=len(set(range(every - 1, model.layers, every)) - dense),
        top_k=config.size(_TOP_K),
    )


def _after_dense_layers(config: ConfigValues, model: ModelSizes) -> ModelSizes:
    if config.values.get("moe_layer_freq") not in (None, 1):  # Only their own code obeys it.
        raise config.refusal(f"moe_layer_freq={config.values['moe_layer_freq']}")
    if config.values.get("num_nextn_predict_layers"):
        model = model.assuming("The layers of num_nextn_predict_layers are not trained.")
    if not config.gives(_TOP_K):
        model = model.assuming(f"A token visits 2 experts, since {_TOP_K} does not say.")
    width = config.size("moe_intermediate_size")
    return model.with_experts(
        number=config.size("n_routed_experts", "num_local_experts", "num_experts"),
        width=width,
        shared_width=width * config.count("n_shared_experts"),
        layers=max(model.layers - config.count("first_k_dense_replace"), 0),
        top_k=config.size(_TOP_K, default=2),
    )


def _deepseek(config: ConfigValues, model: ModelSizes) -> ModelSizes:
    config = replace(config, values={"q_lora_rank": 1536} | config.values)
    model = model.with_latent_attention(
        query_rank=config.size("q_lora_rank") if config.gives("q_lora_rank") else None,
        kv_rank=config.size("kv_lora_rank"),
        plain=config.size("qk_nope_head_dim"),
        rotary=config.size("qk_rope_head_dim"),
        value=config.size("v_head_dim"),
    )
    return _after_dense_layers(config, model)


_DEEPSEEK = Family(groups=(), head_size=(), correct=_deepseek)

EXPERT_FAMILIES = {
    "deepseek_v2": _DEEPSEEK,
    "deepseek_v3": _DEEPSEEK,
    "glm4_moe": Family(default_groups=8, correct=_after_dense_layers),
    "gpt_oss": Family(default_groups=8, default_head_size=64, correct=_in_every_layer),
    "kimi_k2": _DEEPSEEK,
    "mixtral": Family(default_groups=8, correct=_in_every_layer),
    "olmoe": Family(correct=_in_every_layer),
    "qwen2_moe": Family(default_groups=16, correct=partial(_qwen, has_shared=True)),
    "qwen3_moe": Family(default_groups=4, correct=partial(_qwen, has_shared=False)),
}
