"""Phi-3: Mistral with fused matrices."""

from __future__ import annotations

from mindspeed_tp.hf.architecture import Settings
from mindspeed_tp.hf.config import Config
from mindspeed_tp.hf.families import llama, windows
from mindspeed_tp.hf.families.family import Family
from mindspeed_tp.hf.sizes import ModelSizes
from mindspeed_tp.hf.tensors import ATTENTION, MLP
from mindspeed_tp.hf.transforms import JOINED_QKV, SAME

_MODULES = llama.MODULES | {
    f"{ATTENTION}linear_qkv.": ("self_attn.qkv_proj", JOINED_QKV),
    f"{MLP}linear_fc1.": ("mlp.gate_up_proj", SAME),
}


def _read(config: Config, sizes: ModelSizes) -> Settings:
    config.require("embd_pdrop", config["resid_pdrop"])  # Megatron has one option for both.
    config.ignore("original_max_position_embeddings")  # for LongRoPE, which is refused
    dropout = {"hidden_dropout": config.fraction("resid_pdrop")}
    return llama.shaped(config, partial=True) | windows.on_all_layers(config) | dropout


PHI3 = Family(
    "Phi-3, Phi-4",
    "Phi3ForCausalLM",
    _read,
    _MODULES,
    notes="Without LongRoPE, which the models with a context of 128k have",
)
