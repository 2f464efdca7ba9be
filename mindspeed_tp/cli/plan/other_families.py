"""The models that `plan` cannot count, by their type or by a key of their config."""

from __future__ import annotations

import re

from mindspeed_tp.hf.config import Config

# By type, since `transformers` fills in the keys that would give these models away.
_TYPES_BY_CAUSE = {
    "experts": """
        afmoe aria_text axk1 axk2 bailing_hybrid beam cohere2_moe dbrx deepseek_v32 deepseek_v4
        doge dots1 dots3_note dots3_note_text ergo ernie4_5_moe exaone_moe flex_olmo flint
        glm4_moe_lite glm_moe_dsa granitemoe granitemoe_swa granitemoeshared hunyuan_v1_moe hy_v3
        hy_v4 inkling2_loop_text inkling2_text inkling_text jamba jetmoe kimi_linear kolibri1
        kolibri1_1 laguna lara_mini lfm2_moe llama4 llama4_text longcat_flash mellum mimo_v2_flash
        minicpm5_moe minimax minimax_m2 minimax_m3_vl_text param2moe phimoe qwen3_5_moe
        qwen3_5_moe_text qwen3_next qwen4_exp qwen4_exp_text qwen4_moe qwen4_moe_text sarvam_mla
        sarvam_moe solar_open zaya
    """,
    "latent attention": "minicpm3 youtu",
    "recurrent, convolutional or linear-attention layers": """
        bamba falcon_h1 falcon_mamba lfm2 lfm3 mamba mamba2 nemotron_h
        olmo_hybrid qwen3_5 qwen3_5_text qwen4 qwen4_text recurrent_gemma rwkv xlstm zamba zamba2
    """,
    "layers that differ in size, or share weights or K/V": """
        blt dory gemma3n gemma3n_text gemma4 gemma4_assistant gemma4_text gemma4_unified
        gemma4_unified_assistant gemma4_unified_text hrm_text reformer
    """,
    "an encoder and a decoder": """
        bart bigbird_pegasus blenderbot blenderbot-small marian mbart musicgen musicgen_melody mvp
        pegasus plbart prophetnet trocr whisper
    """,
    "image or audio parts among its own": "git moshi phi4_multimodal",
    "embeddings, adapters or an output layer of its own design": """
        apertus1p5_text bert-generation big_bird cpmant electra rembert roc_bert roformer xlm
        xlnet xmod
    """,
    "its own way to state its sizes": "ctrl gpt_neo gpt_neox_japanese openai-gpt xglm",
}

# Keys that change the count of a model of any type.
_KEYS_BY_CAUSE = {
    "layers that differ in size": r"per_layer_config",
    "cross-attention": r"add_cross_attention",
}
# Only the families in hf/sizes/experts.py are read with these.
_EXPERT_KEYS_BY_CAUSE = {
    "experts": r"num_experts|num_local_experts|n_routed_experts",
    "latent attention": r"kv_lora_rank",
}

# Remote code names things freely, so these are wide. Known types ignore such keys.
_UNKNOWN_KEYS_BY_CAUSE = {
    "experts": r".*expert.*|(.*_)?moe(_.*)?",
    "recurrent, convolutional or linear-attention layers": r"(mamba|ssm|conv|linear|hybrid)_.*",
    "layers that differ in size, or share K/V": r"block_configs|num_kv_shared_layers",
    "an encoder and a decoder": r"is_encoder_decoder",
    "gated attention": r"(.*_)?att(ention|n)_(output_)?gate",
}
_ORDINARY_LAYERS = ("attention", "full_attention", "sliding_attention", "chunked_attention")


def refuse_by_type(config: Config, model_type: str) -> None:
    for cause, types in _TYPES_BY_CAUSE.items():
        if model_type in types.split():
            raise config.refusal(f"{cause} (model_type {model_type})")


def refuse_by_keys(config: Config, known_type: bool, has_experts: bool) -> None:
    if not has_experts:
        _refuse_matching(config, _EXPERT_KEYS_BY_CAUSE)
    _refuse_matching(config, _KEYS_BY_CAUSE)
    if known_type:
        return
    _refuse_matching(config, _UNKNOWN_KEYS_BY_CAUSE)
    layer_types = config.values.get("layer_types")
    for kind in layer_types if isinstance(layer_types, list) else ():
        if kind not in _ORDINARY_LAYERS:
            raise config.refusal(f"{kind} among its layer_types")


def _refuse_matching(config: Config, keys_by_cause: dict[str, str]) -> None:
    for cause, pattern in keys_by_cause.items():
        for key, value in config.values.items():
            if value and re.fullmatch(pattern, key):
                raise config.refusal(f"{cause} ({key})")
