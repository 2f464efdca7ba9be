"""The model families, a file each: a table of names and transforms, and how to read the config."""

from mindspeed_tp.hf.families import bloom, gemma, glm, gpt2, llama, mistral, qwen

#: By `model_type`.
FAMILIES = {
    "llama": llama.LLAMA,
    "mistral": mistral.MISTRAL,
    "qwen2": qwen.QWEN2,
    "qwen3": qwen.QWEN3,
    "gemma": gemma.GEMMA,
    "glm": glm.GLM,
    "gpt2": gpt2.GPT2,
    "bloom": bloom.BLOOM,
}
