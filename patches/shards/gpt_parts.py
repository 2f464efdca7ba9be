"""Gives a GPTModel the parts of Hugging Face models that Megatron has no option for."""

from __future__ import annotations

from functools import partial

import torch
from megatron.core.fusions.fused_bias_geglu import quick_gelu
from megatron.core.models.gpt.gpt_model import GPTModel
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.torch_norm import WrappedTorchNorm
from torch import Tensor
from torch.nn import Module

from mindspeed_tp import environment
from mindspeed_tp.errors import UnsupportedError
from mindspeed_tp.extras import Extras
from mindspeed_tp.ops.attention.soft_cap import capped
from mindspeed_tp_patches.extras import tanh_gelu
from mindspeed_tp_patches.policy.job import extras_of

WithBias = tuple[Tensor, Tensor | None]
# TE's spec has the latents' norms inside the up-projections.
_WITH_LATENT_NORMS = (".q_layernorm", ".kv_layernorm", ".linear_q_up_proj", ".linear_kv_up_proj")


def adjust_config(config: TransformerConfig) -> None:
    if extras_of(config).tanh_gelu:
        config.activation_func, config.bias_activation_fusion = tanh_gelu, False
    is_fused = config.bias_activation_fusion and config.activation_func is quick_gelu
    if is_fused and config.add_bias_linear and config.activation_func_clamp_value:
        config.bias_activation_fusion = False
        environment.warn_once_per_job(
            "mindspeed-tp turns bias_activation_fusion off: Megatron's fused quick GeGLU clamps "
            "before it adds the bias, and so computes another model than the unfused one."
        )


class EmbeddingFinish(torch.nn.Module):
    """Scales and normalises the looked-up embeddings. A tied output layer is not affected."""

    def __init__(self, config: TransformerConfig, extras: Extras, sees_own_rows_only: bool) -> None:
        super().__init__()
        self.scale = config.hidden_size**0.5 if extras.scale_embedding else None
        self.norm = None
        if extras.embedding_norm:
            self.norm = torch.nn.LayerNorm(config.hidden_size, config.layernorm_epsilon)
            for parameter in self.norm.parameters():
                vars(parameter)["sequence_parallel"] = sees_own_rows_only

    def after_lookup(self, embedding: object, ids: object, vectors: Tensor) -> Tensor:
        if self.scale:  # Rounded to the vectors' type, as in transformers.
            vectors = vectors * torch.tensor(self.scale, dtype=vectors.dtype, device="cpu")
        return vectors if self.norm is None else self.norm(vectors)


def add_to(model: GPTModel) -> None:
    extras = extras_of(model.config)
    if hasattr(model, "embedding") and (extras.embedding_norm or extras.scale_embedding):
        embedding = model.embedding
        embedding.finish = EmbeddingFinish(
            model.config, extras, embedding.reduce_scatter_embeddings
        )
        embedding.word_embeddings.register_forward_hook(embedding.finish.after_lookup)
    if extras.output_norms:
        _add_output_norms(model)
    if extras.final_logit_softcapping and hasattr(model, "output_layer"):
        model.output_layer.register_forward_hook(partial(_cap, extras.final_logit_softcapping))
    if extras.latent_norm_epsilon and model.config.multi_latent_attention:
        for name, part in model.named_modules():
            if name.endswith(_WITH_LATENT_NORMS) and hasattr(part, "eps"):
                part.eps = extras.latent_norm_epsilon


def _add_output_norms(model: GPTModel) -> None:
    config = model.config
    if config.num_moe_experts or config.mtp_num_layers:
        raise UnsupportedError(
            "--output-norms does not go with experts or multi-token prediction. Leave one out."
        )
    for layer in model.decoder.layers:
        for name, block in (("self_attn", layer.self_attention), ("mlp", layer.mlp)):
            norm = WrappedTorchNorm(config, config.hidden_size, config.layernorm_epsilon)
            layer.add_module(f"post_{name}_layernorm", norm)
            block.register_forward_hook(partial(_normalise, norm))


def _normalise(norm: Module, block: object, inputs: object, outputs: WithBias) -> WithBias:
    output, bias = outputs
    return norm(output if bias is None else output + bias), None


def _cap(cap: float, layer: object, inputs: object, outputs: WithBias) -> WithBias:
    logits, bias = outputs
    return capped(logits, cap), bias
