"""The model families: for each, a table of names and transforms, and how to read the config."""

from mindspeed_tp.hf.families import (
    bloom,
    deepseek,
    gemma,
    glm,
    gpt2,
    gpt_oss,
    llama,
    mistral,
    nemotron,
    phi,
    qwen,
    qwen3_5,
    smollm,
)

#: By `model_type`.
FAMILIES = {
    "llama": llama.LLAMA,
    "mistral": mistral.MISTRAL,
    "mixtral": mistral.MIXTRAL,
    "qwen2": qwen.QWEN2,
    "qwen3": qwen.QWEN3,
    "qwen2_moe": qwen.QWEN2_MOE,
    "qwen3_moe": qwen.QWEN3_MOE,
    "qwen3_next": qwen3_5.QWEN3_NEXT,
    "qwen3_5_text": qwen3_5.QWEN3_5,
    "qwen3_5_moe_text": qwen3_5.QWEN3_5_MOE,
    "nemotron_h": nemotron.NEMOTRON_H,
    "deepseek_v3": deepseek.DEEPSEEK_V3,
    "glm": glm.GLM,
    "glm4": glm.GLM4,
    "glm4_moe": glm.GLM4_MOE,
    "gpt_oss": gpt_oss.GPT_OSS,
    "gemma": gemma.GEMMA,
    "gemma2": gemma.GEMMA2,
    "gemma3_text": gemma.GEMMA3,
    "phi3": phi.PHI3,
    "smollm3": smollm.SMOLLM3,
    "gpt2": gpt2.GPT2,
    "bloom": bloom.BLOOM,
}
