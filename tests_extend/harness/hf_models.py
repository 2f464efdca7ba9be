"""Tiny random models of each family, built by transformers. Widths are small, head counts odd."""

import json

import torch
import transformers
from safetensors.torch import load_file

LLAMA_SIZES = {
    "hidden_size": 36,
    "intermediate_size": 53,
    "num_hidden_layers": 2,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "head_dim": 8,
    "max_position_embeddings": 64,
}


def _llama3(factor, length):
    scaling = {"factor": factor, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    scaling |= {"rope_type": "llama3", "original_max_position_embeddings": length}
    return LLAMA_SIZES | {"rope_parameters": scaling | {"rope_theta": 500000.0}}


MODELS = {
    "llama": ("llama", LLAMA_SIZES | {"attention_bias": True, "mlp_bias": True}),
    "llama that divides": (
        "llama",
        LLAMA_SIZES
        | {
            "num_attention_heads": 6,
            "num_key_value_heads": 2,
            "intermediate_size": 48,
            "vocab_size": 102,
        },
    ),
    "llama 3.1": ("llama", _llama3(8.0, 8192) | {"max_position_embeddings": 16384}),
    "llama 3.2": ("llama", _llama3(32.0, 16) | {"tie_word_embeddings": True}),
    "mistral": ("mistral", LLAMA_SIZES | {"sliding_window": 5}),
    "qwen2": ("qwen2", LLAMA_SIZES),
    "qwen3": ("qwen3", LLAMA_SIZES),
    "gemma": ("gemma", LLAMA_SIZES | {"num_key_value_heads": 1}),
    "glm": ("glm", LLAMA_SIZES),
    "gpt2": ("gpt2", {"n_embd": 40, "n_head": 5, "n_layer": 2, "n_positions": 64}),
    "bloom": ("bloom", {"hidden_size": 42, "n_head": 7, "n_layer": 2}),
}


def tokens():
    return torch.randint(101, (2, 23), generator=torch.Generator().manual_seed(0))


def save_tiny(name, folder, dtype=torch.float32, max_shard_size="5GB", **changes):
    kind, sizes = MODELS[name]
    special = {"vocab_size": 101, "pad_token_id": None, "bos_token_id": 1, "eos_token_id": 2}
    config = transformers.AutoConfig.for_model(kind, **special | sizes | changes)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    model.to(dtype).save_pretrained(folder, max_shard_size=max_shard_size)
    return folder


def logits_of(source, ids=None):
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    with torch.no_grad():
        return model.eval()(tokens() if ids is None else ids).logits


def tensors_in(folder):
    return {k: v for file in folder.glob("*.safetensors") for k, v in load_file(file).items()}


def assert_same_bits(folder, original):
    ours, theirs = tensors_in(folder), tensors_in(original)
    assert ours.keys() == theirs.keys()
    for name, tensor in theirs.items():
        assert (ours[name].dtype, ours[name].shape) == (tensor.dtype, tensor.shape), name
        assert torch.equal(ours[name].view(torch.uint8), tensor.view(torch.uint8)), name


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
