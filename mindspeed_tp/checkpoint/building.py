"""Megatron's `GPTModel` for an architecture."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import parallel_state
from megatron.core.fusions.fused_bias_geglu import quick_gelu
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.core.transformer import MLATransformerConfig, TransformerConfig
from megatron.core.transformer.torch_norm import WrappedTorchNorm

from mindspeed_tp.errors import UnsupportedError
from mindspeed_tp.extras import Extras
from mindspeed_tp.hf.architecture import Architecture, Settings
from mindspeed_tp.hf.options import OF_THE_MODEL
from mindspeed_tp.layers.config import ConfigWithExtras, LatentConfigWithExtras


def build_gpt(architecture: Architecture, config_options: Settings) -> GPTModel:
    """This rank's part, on the device."""
    options = architecture.options()
    of_model = {name: options.pop(name) for name in OF_THE_MODEL.split() if name in options}
    config = _config(architecture, options, config_options)
    stage = {
        "pre_process": parallel_state.is_pipeline_first_stage(),
        "post_process": parallel_state.is_pipeline_last_stage(),
    }
    model = GPTModel(config, _spec(config), **stage, **of_model)
    return model.to(torch.cuda.current_device(), config.params_dtype)


def _config(architecture: Architecture, options: Settings, of_user: Settings) -> TransformerConfig:
    swiglu, quick_geglu = options.pop("swiglu"), options.pop("quick_geglu", False)
    options |= {
        "gated_linear_unit": swiglu or quick_geglu,
        "activation_func": F.silu if swiglu else quick_gelu if quick_geglu else F.gelu,
        "tensor_model_parallel_size": parallel_state.get_tensor_model_parallel_world_size(),
        "pipeline_model_parallel_size": parallel_state.get_pipeline_model_parallel_world_size(),
        "pipeline_dtype": of_user.get("params_dtype", torch.float32),
        "transformer_impl": "local",
        "perform_initialization": False,
    }
    if architecture.sizes.shape.experts:
        options |= _expert_groups(architecture)
    if architecture.sizes.shape.latent:
        # Without its flag there is no such rank, but the config has a default.
        options |= {name: architecture[name] for name in ("rotary_base", "q_lora_rank")}
    options |= of_user
    # Megatron reads these from the config, though it has no such fields.
    yarn = {name: options.pop(name) for name in list(options) if name.startswith("yarn_")}
    extras, is_latent = architecture.extras, architecture.sizes.shape.latent
    if extras == Extras():
        config = (MLATransformerConfig if is_latent else TransformerConfig)(**options)
        config.mindspeed_tp_extras = extras  # Else the flags' would count.
    else:
        kind = LatentConfigWithExtras if is_latent else ConfigWithExtras
        config = kind(**options, mindspeed_tp_extras=extras)
    vars(config).update(yarn)
    return config


def _expert_groups(architecture: Architecture) -> Settings:
    ranks = parallel_state.get_expert_tensor_parallel_world_size()
    if architecture["expert_tensor_parallel_size"] not in (None, ranks):
        raise UnsupportedError(
            f"This model's experts have biases, which Megatron cannot split over {ranks} ranks. "
            "Call initialize_model_parallel with expert_tensor_parallel_size=1, and spread the "
            "experts by expert_model_parallel_size."
        )
    return {
        "expert_tensor_parallel_size": ranks,
        "expert_model_parallel_size": parallel_state.get_expert_model_parallel_world_size(),
    }


def _spec(config: TransformerConfig) -> Any:
    if config.num_moe_experts:
        block = gpt_layer_specs.get_gpt_decoder_block_spec(config, False, config.normalization)
        return replace(block, layer_norm=WrappedTorchNorm)  # Apex's has no RMSNorm.
    return gpt_layer_specs.get_gpt_layer_local_spec(
        qk_layernorm=config.qk_layernorm,
        multi_latent_attention=config.multi_latent_attention,
        normalization=config.normalization,
    )
