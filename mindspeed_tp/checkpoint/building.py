"""Builds Megatron's `GPTModel`, or its `HybridModel`, for a Hugging Face architecture."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import parallel_state
from megatron.core.activations import squared_relu
from megatron.core.fusions.fused_bias_geglu import quick_gelu
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.torch_norm import WrappedTorchNorm

from mindspeed_tp.errors import UnsupportedError
from mindspeed_tp.hf.architecture import Architecture, Settings
from mindspeed_tp.hf.options import OF_THE_MODEL
from mindspeed_tp.hf.sizes import PATTERN
from mindspeed_tp.layers.config import ConfigWithExtras, ConfigWithYarn, LatentConfigWithExtras


def build_gpt(architecture: Architecture, config_options: Settings) -> GPTModel | list[GPTModel]:
    """Builds this rank's part on the device. An interleaved pipeline gets a list of chunks."""
    options = architecture.options()
    of_model = {name: options.pop(name) for name in OF_THE_MODEL.split() if name in options}
    pattern, _ = options.pop(PATTERN, ""), options.pop("spec", None)
    config = _config(architecture, options, config_options)

    def chunk(vp_stage: int | None) -> GPTModel:
        stage = {
            "pre_process": parallel_state.is_pipeline_first_stage(False, vp_stage),
            "post_process": parallel_state.is_pipeline_last_stage(False, vp_stage),
            "vp_stage": vp_stage,
        }
        arguments = stage | of_model
        model = _hybrid(config, pattern, arguments) if pattern else _gpt(config, arguments)
        return model.to(torch.cuda.current_device(), config.params_dtype)

    chunks = config.virtual_pipeline_model_parallel_size
    return [chunk(number) for number in range(chunks)] if chunks else chunk(None)


def _gpt(config: TransformerConfig, options: Settings) -> GPTModel:
    spec, mtp = _spec(config, vp_stage=options["vp_stage"]), None
    if config.mtp_num_layers:
        uses_te = config.transformer_impl == "transformer_engine"
        mtp = gpt_layer_specs.get_gpt_mtp_block_spec(config, spec, uses_te, options["vp_stage"])
    return GPTModel(config, spec, mtp_block_spec=mtp, **options)


def _hybrid(config: TransformerConfig, pattern: str, options: Settings) -> Any:
    from megatron.core.models.mamba import MambaModel  # Since 0.18, a subclass of `HybridModel`.
    from megatron.core.models.mamba.mamba_layer_specs import mamba_stack_spec

    if options["vp_stage"] is None:  # Megatron 0.16 has no such argument.
        del options["vp_stage"]
    return MambaModel(config, mamba_stack_spec=mamba_stack_spec, **{PATTERN: pattern}, **options)


def _config(architecture: Architecture, options: Settings, of_user: Settings) -> TransformerConfig:
    swiglu, quick_geglu = options.pop("swiglu"), options.pop("quick_geglu", False)
    activation = F.silu if swiglu else quick_gelu if quick_geglu else F.gelu
    # Megatron's specs with a mixer have only TE's form, which the adaptor also builds without TE.
    has_te_spec = architecture.sizes.pattern or architecture.sizes.shape.mixers
    if has_te_spec and of_user.get("transformer_impl") not in (None, "transformer_engine"):
        raise ValueError(
            "Megatron has only TE's spec for this model. Leave out transformer_impl: that spec is "
            "also built where TE is not installed."
        )
    options |= {
        "is_hybrid_model": bool(architecture.sizes.pattern),
        "gated_linear_unit": swiglu or quick_geglu,
        "activation_func": squared_relu if options.pop("squared_relu", False) else activation,
        "pipeline_dtype": of_user.get("params_dtype", torch.float32),
        "transformer_impl": "transformer_engine" if has_te_spec else "local",
        "perform_initialization": False,
    }
    kind = ConfigWithYarn if architecture["position_embedding_type"] == "yarn" else ConfigWithExtras
    if architecture.sizes.shape.latent:
        kind = LatentConfigWithExtras
        # Set both even if unset, since the config class has other defaults than the flags.
        options |= {name: architecture[name] for name in ("rotary_base", "q_lora_rank")}
    sizes = _group_sizes(architecture)
    for name, size in sizes.items():
        if of_user.get(name) not in (None, size):
            raise ValueError(
                f"{name} is {of_user[name]}, but Megatron's process groups have {size}. "
                "Give it to initialize_model_parallel instead."
            )
    # Pass the extras even if there are none, or those of the job's flags would apply.
    return kind(**options | of_user | sizes, mindspeed_tp_extras=architecture.extras)


def _group_sizes(architecture: Architecture) -> Settings:
    """Returns the config's fields that have to agree with Megatron's process groups."""
    for name in ("get_gtp_weight_remat_world_size", "get_expert_gtp_weight_remat_world_size"):
        if (ranks := getattr(parallel_state, name, lambda: 1)()) > 1:  # from Megatron 0.21 on
            raise UnsupportedError(
                f"gpt_from_hf cannot load weights that generalised tensor parallelism splits over "
                f"{ranks} more ranks. Initialise the groups without it, or use import-hf."
            )
    chunks = parallel_state.get_virtual_pipeline_model_parallel_world_size()
    sizes = {
        "tensor_model_parallel_size": parallel_state.get_tensor_model_parallel_world_size(),
        "context_parallel_size": parallel_state.get_context_parallel_world_size(),
        "pipeline_model_parallel_size": parallel_state.get_pipeline_model_parallel_world_size(),
        "virtual_pipeline_model_parallel_size": chunks,
    }
    if not architecture.sizes.shape.experts:
        return sizes
    ranks = parallel_state.get_expert_tensor_parallel_world_size()
    if architecture["expert_tensor_parallel_size"] not in (None, ranks):
        raise UnsupportedError(
            f"This model's experts have biases, which Megatron cannot split over {ranks} ranks. "
            "Call initialize_model_parallel with expert_tensor_parallel_size=1, and spread the "
            "experts by expert_model_parallel_size."
        )
    return sizes | {
        "expert_tensor_parallel_size": ranks,
        "expert_model_parallel_size": parallel_state.get_expert_model_parallel_world_size(),
    }


def _spec(config: TransformerConfig, vp_stage: int | None) -> Any:
    if config.experimental_attention_variant:
        from megatron.core.models.gpt import experimental_attention_variant_module_specs as specs

        return specs.get_transformer_block_with_experimental_attention_variant_spec(
            config, vp_stage
        )
    if config.num_moe_experts:
        block = gpt_layer_specs.get_gpt_decoder_block_spec(
            config, False, config.normalization, vp_stage=vp_stage
        )
        return replace(block, layer_norm=WrappedTorchNorm)  # Apex's has no RMSNorm.
    return gpt_layer_specs.get_gpt_layer_local_spec(
        qk_layernorm=config.qk_layernorm,
        multi_latent_attention=config.multi_latent_attention,
        normalization=config.normalization,
    )
