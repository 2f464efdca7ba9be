"""Gives a GPTModel the parts of Hugging Face models that Megatron has no option for."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mindspeed_tp.errors import UnsupportedError
from mindspeed_tp.extras import Extras
from mindspeed_tp_patches.policy import choice


def tanh_gelu(x: Tensor) -> Tensor:
    return F.gelu(x, approximate="tanh")


def refuse_in(model: Any, config: Any) -> None:
    """For a model that is no GPTModel."""
    if flags := [word for word in choice.extras_of(config).as_flags() if word.startswith("--")]:
        raise UnsupportedError(
            f"Only GPTModel has {', '.join(flags)}, and this is a {type(model).__name__}. "
            "Leave that out."
        )


def adjust_config(config: Any) -> None:
    if choice.extras_of(config).tanh_gelu:
        config.activation_func, config.bias_activation_fusion = tanh_gelu, False


class EmbeddingFinish(torch.nn.Module):
    """What follows the lookup of the word embeddings, but not their use in the output layer."""

    def __init__(self, config: Any, extras: Extras, sees_own_rows_only: bool) -> None:
        super().__init__()
        self.scale = config.hidden_size**0.5 if extras.scale_embedding else None
        self.norm = None
        if extras.embedding_norm:
            self.norm = torch.nn.LayerNorm(config.hidden_size, config.layernorm_epsilon)
            for parameter in self.norm.parameters():
                vars(parameter)["sequence_parallel"] = sees_own_rows_only

    def after_lookup(self, embedding: Any, ids: Any, vectors: Tensor) -> Tensor:
        if self.scale:  # Rounded to the vectors' type, as in transformers.
            vectors = vectors * torch.tensor(self.scale, dtype=vectors.dtype, device="cpu")
        return vectors if self.norm is None else self.norm(vectors)


def add_to(model: Any) -> None:
    extras = choice.extras_of(model.config)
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
