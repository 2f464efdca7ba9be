"""Nemotron-H, whose layers are each Mamba, attention without positions, an MLP or experts."""

from __future__ import annotations

import math

from mindspeed_tp.hf.architecture import Settings
from mindspeed_tp.hf.config import Config
from mindspeed_tp.hf.families import experts
from mindspeed_tp.hf.families.family import EXPERT, Family, Mtp, Sources
from mindspeed_tp.hf.sizes import ModelSizes
from mindspeed_tp.hf.tensors import ATTENTION, EXPERTS, MAMBA, MLP, ROUTER, SHARED
from mindspeed_tp.hf.transforms import Q_K_AND_V, SAME
from mindspeed_tp.layout.mixers import MAMBA_CONVOLUTION

#: Every release of Megatron has its spec for hybrids under this name.
SPEC = "megatron.core.models.mamba.mamba_layer_specs mamba_stack_spec"
_MAMBA_NORM_EPSILON = 1e-5  # Megatron hard-codes this.


def _mlp(stem: str, module: str) -> Sources:
    return {
        f"{stem}linear_fc1.": (f"{module}.up_proj", SAME),
        f"{stem}linear_fc2.": (f"{module}.down_proj", SAME),
    }


_MODULES = {
    "embedding.word_embeddings.": ("embeddings", SAME),
    "input_layernorm.": ("norm", SAME),
    "pre_mlp_layernorm.": ("norm", SAME),
    MAMBA: ("mixer", SAME),
    **{
        f"{MAMBA}{name}.": (f"mixer.{name}", SAME)
        for name in ("in_proj", "conv1d", "norm", "out_proj")
    },
    f"{ATTENTION}linear_qkv.": ("mixer.q_proj mixer.k_proj mixer.v_proj", Q_K_AND_V),
    f"{ATTENTION}linear_proj.": ("mixer.o_proj", SAME),
    **_mlp(MLP, "mixer"),
    **_mlp(SHARED, "mixer.shared_experts"),
    ROUTER: ("mixer.gate", SAME),
    f"{ROUTER}expert_bias": ("mixer.gate.e_score_correction_bias", SAME),
    f"{MLP}fc1_latent_proj.": ("mixer.fc1_latent_proj", SAME),
    f"{MLP}fc2_latent_proj.": ("mixer.fc2_latent_proj", SAME),
    f"{EXPERTS}linear_fc1.weight": ("mixer.experts.up_proj", SAME),
    f"{EXPERTS}linear_fc2.weight": ("mixer.experts.down_proj", SAME),
    "decoder.final_norm.": ("norm_f", SAME),
}
_PER_EXPERT = {
    f"{stem}weight": (f"{module}.weight", SAME)
    for stem, (module, _) in _mlp(EXPERTS, f"mixer.experts.{EXPERT}").items()
}
_MTP = Mtp(
    {name: f"{{first}}{name}" for name in ("enorm", "hnorm", "eh_proj")}
    | {"final_layernorm": "{last}final_layernorm"},
    key="num_nextn_predict_layers",
)


def _read(config: Config, sizes: ModelSizes) -> Settings:
    required = {
        "mlp_hidden_act": "relu2",
        "mamba_hidden_act": "silu",
        "conv_kernel": MAMBA_CONVOLUTION,
        "use_conv_bias": True,
        "use_bias": False,
        "mlp_bias": False,
        "layer_norm_epsilon": _MAMBA_NORM_EPSILON,
    }
    for key, value in required.items():
        config.require(key, value)
    config.require("time_step_limit", [0, math.inf], (0, math.inf))
    # These choose a kernel, or the first weights, or what a cache keeps.
    config.ignore("""chunk_size use_mamba_kernels rescale_prenorm_residual time_step_min
        time_step_max time_step_floor num_logits_to_keep mamba_ssm_cache_dtype""")
    if not sizes.shape.experts:
        config.ignore("""n_routed_experts moe_intermediate_size moe_latent_size num_experts_per_tok
            moe_shared_expert_intermediate_size""")
    return experts.sigmoid_router(config, sizes) | {
        "spec": SPEC,
        "squared_relu": True,
        "add_bias_linear": False,
        "normalization": "RMSNorm",
        "position_embedding_type": "none",
        "max_sequence_length": config.size("max_position_embeddings"),
        "attention_dropout": config.fraction("attention_dropout"),
        "hidden_dropout": 0.0,
    }


NEMOTRON_H = Family(
    "Nemotron-H, Nemotron Nano 2, Nemotron 3",
    "NemotronHForCausalLM",
    _read,
    _MODULES,
    _PER_EXPERT,
    base="backbone.",
    other_base="model.",
    mtp=_MTP,
    notes="A `HybridModel`, for Megatron's `pretrain_hybrid.py` or `pretrain_mamba.py`",
)
