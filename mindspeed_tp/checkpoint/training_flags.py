"""Checks that a `megatron.training` run's flags describe the model in the export's config.json.

A flag that can change what a model computes is listed either here or in `hf/options.py`.
test_export_flags.py lists all other flags as harmless.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from mindspeed_tp.errors import UnsupportedError
from mindspeed_tp.extras import Extras
from mindspeed_tp.hf.architecture import Architecture
from mindspeed_tp.hf.families import nemotron
from mindspeed_tp.hf.options import ONLY_IF_GIVEN, OPTIONS, Role, as_text, flag_of, names_in_args

#: The features that no supported family has: the name in `args`, and the value that means "off".
#: None means "off" too.
REFUSED: dict[str, object] = {
    # Activations
    "use_grouped_gemm_for_dense_mlp": False,  # It takes gate and up rows as interleaved.
    "activation_func_tanh_clamp_scale": None,
    "activation_func_tanh_clamp_scale_linear": None,
    # Attention
    "qk_l2_norm": False,
    # The residual stream
    "use_mup": False,
    "enable_mhc_connections": False,
    "wide_residual_num_streams": None,
    # Other layers
    "heterogeneous_layers_config_path": None,
    "heterogeneous_layers_config_encoded_json": None,
    # A model that the flags do not describe
    "spec": ["local"],
    "yaml_cfg": None,
    "use_legacy_models": False,
}
REFUSED_WITH_EXPERTS: dict[str, object] = {
    "moe_apply_probs_on_input": False,
    "moe_num_hash_layers": 0,
    "moe_shortcut_connection": False,
    # These interleave gate and up rows.
    "moe_mlp_glu_interleave_size": None,
    "moe_shared_expert_glu_interleave_size": None,
}
#: Load balancing by anything but a loss changes the chosen experts, also in inference.
BALANCING = "moe_router_load_balancing_type"
_BY_A_LOSS = {"aux_loss", "seq_aux_loss", "global_aux_loss", "none"}
_HYBRID_SPECS = (nemotron.SPEC, "megatron.core.models.hybrid.hybrid_layer_specs hybrid_stack_spec")


def check(args: Any, model: Architecture, holder: str) -> None:
    """Raises unless a run's `args` match `model`. `holder` names the checkpoint in the error."""
    if used := _unsupported_flags(args, model):
        raise UnsupportedError(
            f"{holder} was trained with {', '.join(used)}, which export-hf cannot carry over: "
            "transformers would compute another model. Train without that, or keep the model in "
            "Megatron."
        )
    differences = (_difference(_values_in(args, name), model, name) for name in OPTIONS)
    problems = [each for each in differences if each]
    if (extras := _extras_of(args)) != model.extras:
        problems.append(f"the flags {extras.as_flags()}, not {model.extras.as_flags()}")
    if problems:
        raise ValueError(
            f"{holder} was trained with {'; '.join(problems)} as in the config.json. Give "
            "--like a config that describes this run, or keep the model in Megatron."
        )


def check_built(gpt: Any, model: Architecture) -> None:
    """Raises unless the options of the model and of its config match `model`."""
    rope = getattr(gpt, "rotary_pos_emb", None)
    kept = vars(gpt.config) | {
        "position_embedding_type": gpt.position_embedding_type,
        "rotary_base": getattr(gpt, "rotary_base", None),  # A hybrid keeps none of these.
        "rope_scaling": getattr(gpt, "rotary_scaling", None),
        "seq_len_interpolation_factor": getattr(rope, "seq_len_interpolation_factor", None),
    }
    if gpt.config.multi_latent_attention:
        kept["rotary_base"] = gpt.config.rotary_base
    else:
        kept["rotary_percent"] = getattr(gpt, "rotary_percent", None)
    if kept.get("yarn_rotary_scaling_factor"):  # With --partial-yarn, the model says "rope".
        kept["position_embedding_type"] = "yarn"
    names = (name for name in OPTIONS if name in kept)
    if problems := [each for name in names if (each := _difference([kept[name]], model, name))]:
        raise ValueError(
            f"The model was built with {'; '.join(problems)} as in the config.json. Give `like` "
            "a config that describes this model."
        )


def _values_in(args: Any, name: str) -> list[Any]:
    return [getattr(args, each) for each in names_in_args(name) if hasattr(args, each)]


def _difference(found: list[Any], model: Architecture, name: str) -> str | None:
    option, wanted, layers = OPTIONS[name], model[name], model.sizes.layers
    if option.role is not Role.MATHS or not model.is_affected_by(name):
        return None
    for value in found or [None] * (name in ONLY_IF_GIVEN):
        value = option.default if value is None else value
        if option.canonical(value, layers) != option.canonical(wanted, layers):
            return f"--{flag_of(name)} ({as_text(value)}), not {as_text(wanted)}"
    return None


def _extras_of(args: Any) -> Extras:
    """Reads the extras, including the soft cap that newer Megatron versions have a flag for."""
    extras = Extras.from_flags(args)
    cap = extras.attn_logit_softcapping or getattr(args, "attn_logit_softcapping", None)
    return replace(extras, attn_logit_softcapping=cap)


def _unsupported_flags(args: Any, model: Architecture) -> list[str]:
    refused = REFUSED | REFUSED_WITH_EXPERTS if model.sizes.shape.experts else REFUSED
    used = [name for name, off in refused.items() if getattr(args, name, None) not in (None, off)]
    if "spec" in used and model.sizes.pattern and " ".join(args.spec) in _HYBRID_SPECS:
        used.remove("spec")
    kinds = getattr(args, BALANCING, None) or []
    if model.sizes.shape.experts and set([kinds] if isinstance(kinds, str) else kinds) - _BY_A_LOSS:
        used.append(BALANCING)
    return [f"--{name.replace('_', '-')} ({getattr(args, name)})" for name in used]
