"""Checks that the flags of a `megatron.training` run describe the model that an export claims.

Only flags that can change what a model computes are here. A test classes all the others.
"""

from __future__ import annotations

from typing import Any

from mindspeed_tp.errors import UnsupportedError
from mindspeed_tp.extras import Extras
from mindspeed_tp.hf.architecture import Architecture

#: What no supported family has, by its name in `args`, with the value that leaves it off.
#: None leaves each of them off too.
REFUSED: dict[str, object] = {
    # Activations
    "squared_relu": False,
    "quick_geglu": False,
    "glu_linear_offset": 0,
    "use_grouped_gemm_for_dense_mlp": False,  # It takes gate and up rows as interleaved.
    "activation_func_clamp_value": None,
    "activation_func_tanh_clamp_scale": None,
    "activation_func_tanh_clamp_scale_linear": None,
    # Attention
    "softmax_type": "vanilla",
    "softmax_scale": None,  # No flag, but Megatron takes it from `args` if a script sets it.
    "attn_logit_softcapping": None,
    "qk_l2_norm": False,
    "attention_output_gate": False,
    "multi_latent_attention": False,
    "experimental_attention_variant": None,
    # The residual stream
    "use_mup": False,
    "enable_mhc_connections": False,
    "wide_residual_num_streams": None,
    # Other layers
    "num_experts": 0,
    "mtp_num_layers": 0,
    "is_hybrid_model": False,
    "hybrid_layer_pattern": None,
    "hybrid_override_pattern": None,
    "heterogeneous_layers_config_path": None,
    "heterogeneous_layers_config_encoded_json": None,
    # A model that the flags do not describe
    "spec": ["local"],
    "yaml_cfg": None,
    "use_legacy_models": False,
}
REFUSED_WITH_ROPE: dict[str, object] = {
    "rotary_seq_len_interpolation_factor": 1,
    "no_rope_freq": 0,
}
REFUSED_WITH_WINDOW: dict[str, object] = {"window_attn_skip_freq": None}


def carried_over(model: Architecture) -> dict[str, object]:
    """What the config says of the flags that no tensor's shape gives away."""
    expected: dict[str, object] = {
        "num_attention_heads": model.shape.heads,
        "kv_channels": model.shape.head_size,
        "position_embedding_type": model.positions,
        "window_size": model.config_options()["window_size"],
        # Megatron's releases name these two differently.
        "norm_epsilon": model.epsilon,
        "layernorm_epsilon": model.epsilon,
        "apply_layernorm_1p": model.zero_centered_norm,
        "layernorm_zero_centered_gamma": model.zero_centered_norm,
    }
    if model.positions == "rope":
        expected["rotary_base"] = model.rotary_base
        expected["rotary_percent"] = model.rotary_percent
        expected["rotary_interleaved"] = model.rotary_interleaved
        expected["use_rope_scaling"] = model.rope_scaling
    if model.rope_scaling:
        expected["rope_scaling_factor"] = 8  # A config with another factor needs --llama3-rope.
    return expected


def check(args: Any, model: Architecture, holder: str) -> None:
    _refuse_what_no_family_has(args, model, holder)
    problems = [
        f"{name}={getattr(args, name)}, not {value}"
        for name, value in carried_over(model).items()
        if getattr(args, name, value) != value
    ]
    if (extras := Extras.from_flags(args)) != model.extras:
        problems.append(f"the flags {extras.as_flags()}, not {model.extras.as_flags()}")
    if problems:
        raise ValueError(
            f"{holder} was trained with {'; '.join(problems)} as in the config.json. Give "
            "--like a config that describes this run."
        )


def _refuse_what_no_family_has(args: Any, model: Architecture, holder: str) -> None:
    refused = dict(REFUSED)
    if model.positions == "rope":
        refused |= REFUSED_WITH_ROPE
    if model.window:
        refused |= REFUSED_WITH_WINDOW
    used = [
        f"--{name.replace('_', '-')} ({getattr(args, name)})"
        for name, off in refused.items()
        if getattr(args, name, None) not in (None, off)
    ]
    if used:
        raise UnsupportedError(
            f"{holder} was trained with {', '.join(used)}, which export-hf cannot carry over: "
            "transformers would compute another model. Train without that, or keep the model in "
            "Megatron."
        )
