"""Gives a GPTModel the parts of Hugging Face models that Megatron has no option for."""

from __future__ import annotations

import torch
from megatron.core.models.gpt.gpt_model import GPTModel
from megatron.core.transformer import TransformerConfig
from torch import Tensor

from mindspeed_tp.errors import UnsupportedError
from mindspeed_tp.extras import Extras
from mindspeed_tp_patches.extras import tanh_gelu
from mindspeed_tp_patches.policy.job import extras_of


def adjust_config(config: TransformerConfig) -> None:
    if extras_of(config).tanh_gelu:
        config.activation_func, config.bias_activation_fusion = tanh_gelu, False


class EmbeddingFinish(torch.nn.Module):
    """What follows the lookup of the word embeddings, but not their use in the output layer."""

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
    if extras.llama3_rope:
        if model.position_embedding_type != "rope" or model.config.multi_latent_attention:
            raise UnsupportedError(
                "--llama3-rope scales GPTModel's own RoPE, which this model does not use. Leave it "
                "out, or use the position embedding type rope without multi-latent attention."
            )
        rope = model.rotary_pos_emb
        rope.inv_freq = rope._apply_scaling(rope.inv_freq, *extras.llama3_rope)
