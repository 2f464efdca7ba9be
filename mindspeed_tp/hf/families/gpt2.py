"""GPT-2, and what the families that are shaped like it share."""

from __future__ import annotations

from mindspeed_tp.hf.architecture import Settings
from mindspeed_tp.hf.config import Config
from mindspeed_tp.hf.families.family import Family
from mindspeed_tp.hf.sizes import ModelSizes
from mindspeed_tp.hf.tensors import ATTENTION, MLP
from mindspeed_tp.hf.transforms import SAME, TRANSPOSED, TRANSPOSED_QKV

_TANH_GELUS = ("gelu_new", "gelu_pytorch_tanh", "gelu_fast")

_MODULES = {
    "embedding.word_embeddings.": ("wte", SAME),
    "embedding.position_embeddings.": ("wpe", SAME),
    "input_layernorm.": ("ln_1", SAME),
    f"{ATTENTION}linear_qkv.": ("attn.c_attn", TRANSPOSED_QKV),
    f"{ATTENTION}linear_proj.": ("attn.c_proj", TRANSPOSED),
    "pre_mlp_layernorm.": ("ln_2", SAME),
    f"{MLP}linear_fc1.": ("mlp.c_fc", TRANSPOSED),
    f"{MLP}linear_fc2.": ("mlp.c_proj", TRANSPOSED),
    "decoder.final_layernorm.": ("ln_f", SAME),
}


def shaped(config: Config, sizes: ModelSizes) -> Settings:
    if sizes.shape.hidden % sizes.shape.heads:
        raise config.unsupported("n_head", f"a divisor of the hidden size {sizes.shape.hidden}")
    epsilon = config.fraction("layer_norm_epsilon")
    return {"normalization": "LayerNorm", "layernorm_epsilon": epsilon}


def _read(config: Config, sizes: ModelSizes) -> Settings:
    config.require("activation_function", "gelu", *_TANH_GELUS)
    config.require("scale_attn_weights", True)
    config.require("scale_attn_by_inverse_layer_idx", False)
    config.require("add_cross_attention", None, False)
    config.require("embd_pdrop", config["resid_pdrop"])  # Megatron has one option for both.
    config.ignore("reorder_and_upcast_attn attention_dropout")  # These only pick a kernel.
    # Only the heads for other tasks read these.
    config.ignore("hidden_dropout summary_activation summary_first_dropout summary_last_dropout")
    config.ignore("summary_proj_to_labels summary_type summary_use_proj")
    return shaped(config, sizes) | {
        "position_embedding_type": "learned_absolute",
        "max_sequence_length": config.size("n_positions"),
        "attention_dropout": config.fraction("attn_pdrop"),
        "hidden_dropout": config.fraction("resid_pdrop"),
        "tanh_gelu": config["activation_function"] in _TANH_GELUS,
    }


GPT2 = Family(
    "GPT-2",
    "GPT2LMHeadModel",
    _read,
    _MODULES,
    base="transformer.",
    layer="h",
    notes="`embd_pdrop` and `resid_pdrop` must agree",
)
