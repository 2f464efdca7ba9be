"""Tiny random models of each family, built by transformers. Widths are small, head counts odd."""

import copy
import json

import torch
import transformers
from safetensors.torch import load_file, save_file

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


def _yarn(**more):
    scaling = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
    return {"rope_parameters": scaling | {"rope_theta": 100.0} | more}


LINEAR = {"rope_type": "linear", "factor": 3.0, "rope_theta": 1e4}
WINDOW = {"use_sliding_window": True, "sliding_window": 5}
EXPERTS = LLAMA_SIZES | {"moe_intermediate_size": 19, "num_experts": 5, "num_experts_per_tok": 2}
LOCAL_EXPERTS = LLAMA_SIZES | {"num_local_experts": 5, "num_experts_per_tok": 2}
SIGMOID_EXPERTS = LLAMA_SIZES | {
    "moe_intermediate_size": 19,
    "n_routed_experts": 7,
    "num_experts_per_tok": 3,
    "n_group": 1,
    "topk_group": 1,
    "first_k_dense_replace": 1,
    "routed_scaling_factor": 1.5,
}
LATENT = {name: size for name, size in SIGMOID_EXPERTS.items() if name != "head_dim"} | {
    "num_attention_heads": 5,
    "num_key_value_heads": 5,
    "q_lora_rank": 13,
    "kv_lora_rank": 11,
    "qk_nope_head_dim": 7,
    "qk_rope_head_dim": 6,
    "v_head_dim": 9,
}
GEMMA = LLAMA_SIZES | {"sliding_window": 5, "query_pre_attn_scalar": 5}
DELTA_NET = LLAMA_SIZES | {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 4,
    "linear_value_head_dim": 5,
    "linear_conv_kernel_dim": 3,
    "partial_rotary_factor": 0.5,
}
DELTA_NET_AND_EXPERTS = DELTA_NET | EXPERTS | {"shared_expert_intermediate_size": 23}
MAMBA = {name: size for name, size in LLAMA_SIZES.items() if name != "num_hidden_layers"} | {
    "hybrid_override_pattern": "M-*M",
    "mamba_num_heads": 6,
    "n_groups": 2,
    "mamba_head_dim": 5,
    "ssm_state_size": 4,
    "chunk_size": 8,
}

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
    "qwen2.5 with yarn": ("qwen2", LLAMA_SIZES | _yarn() | WINDOW | {"max_window_layers": 1}),
    "llama with linear scaling": ("llama", LLAMA_SIZES | {"rope_parameters": LINEAR}),
    "mixtral": ("mixtral", LOCAL_EXPERTS | {"sliding_window": 5}),
    "qwen2_moe": (
        "qwen2_moe",
        EXPERTS | WINDOW | {"shared_expert_intermediate_size": 23, "mlp_only_layers": [1]},
    ),
    "qwen3_moe": ("qwen3_moe", EXPERTS | _yarn(attention_factor=1.3) | {"norm_topk_prob": True}),
    "qwen3_next": ("qwen3_next", DELTA_NET_AND_EXPERTS | {"mlp_only_layers": [0]}),
    "qwen3.5": ("qwen3_5_text", DELTA_NET | {"tie_word_embeddings": True}),
    "qwen3.5 moe": ("qwen3_5_moe_text", DELTA_NET_AND_EXPERTS),
    "nemotron_h": ("nemotron_h", MAMBA),
    "nemotron 3": (
        "nemotron_h",
        MAMBA
        | {"hybrid_override_pattern": "ME*E", "n_routed_experts": 7, "num_experts_per_tok": 3}
        | {"moe_intermediate_size": 19, "moe_shared_expert_intermediate_size": 23}
        | {"routed_scaling_factor": 1.5, "moe_latent_size": 12},
    ),
    "glm4": ("glm4", LLAMA_SIZES | _yarn()),
    "glm4_moe": ("glm4_moe", SIGMOID_EXPERTS | {"use_qk_norm": True, "attention_bias": True}),
    "deepseek_v3": (
        "deepseek_v3",
        LATENT
        | _yarn(mscale=1.0, mscale_all_dim=0.7, beta_fast=1.0, beta_slow=0.25)
        | {"n_routed_experts": 25, "n_group": 5, "topk_group": 2, "num_experts_per_tok": 4},
    ),
    "moonlight": (
        "deepseek_v3",
        LATENT | {"q_lora_rank": None, "rms_norm_eps": 0.01, "first_k_dense_replace": 0},
    ),
    "gpt_oss": (
        "gpt_oss",
        LOCAL_EXPERTS | _yarn(truncate=False) | {"sliding_window": 5, "swiglu_limit": 1.0},
    ),
    "phi3": ("phi3", LLAMA_SIZES | {"sliding_window": 5, "partial_rotary_factor": 0.75}),
    "gemma2": ("gemma2", GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}),
    "gemma3": (
        "gemma3_text",
        GEMMA
        | {
            "layer_types": ["sliding_attention", "full_attention"],
            "rope_parameters": {
                "full_attention": LINEAR,
                "sliding_attention": {"rope_theta": 50.0},
            },
        },
    ),
    "smollm3": ("smollm3", LLAMA_SIZES | WINDOW | {"no_rope_layer_interval": 2}),
    "gpt2": ("gpt2", {"n_embd": 40, "n_head": 5, "n_layer": 2, "n_positions": 64}),
    "bloom": ("bloom", {"hidden_size": 42, "n_head": 7, "n_layer": 2}),
}

HYBRIDS = [
    name for name, (kind, _) in MODELS.items() if kind.startswith(("qwen3_5", "qwen3_n", "nemo"))
]
WITH_ATTENTION_ONLY = [name for name in MODELS if name not in HYBRIDS]
WITH_EXPERTS = [name for name in WITH_ATTENTION_ONLY if "num_experts_per_tok" in MODELS[name][1]]


def tokens():
    return torch.randint(101, (2, 23), generator=torch.Generator().manual_seed(0))


def save_tiny(name, folder, dtype=torch.float32, max_shard_size="5GB", fused=False, **changes):
    kind, sizes = MODELS[name]
    special = {"vocab_size": 101, "pad_token_id": None, "bos_token_id": 1, "eos_token_id": 2}
    config = transformers.AutoConfig.for_model(kind, **copy.deepcopy(special | sizes | changes))
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    biases = (each for name, each in model.named_buffers() if name.endswith("correction_bias"))
    for parameter in (*model.parameters(), *biases):
        parameter.data += 0.2 * torch.randn_like(parameter)
    options = {"max_shard_size": max_shard_size, "save_original_format": not fused}
    model.to(dtype).save_pretrained(folder, **options)
    return folder


def load(source):
    options = {"experts_implementation": "eager"}  # Grouped products need multiples of 4.
    if '"gemma2"' in (source / "config.json").read_text():
        options["attn_implementation"] = "eager"  # torch's attention has no cap.
    return transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32, **options)


def logits_of(source, ids=None):
    model = load(source)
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


def replace_tensors(folder, changes):
    save_file(tensors_in(folder) | changes, folder / "new")
    (folder / "new").replace(folder / "model.safetensors")


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
