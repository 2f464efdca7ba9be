"""A Hugging Face model in Megatron's terms: its options, its flags and its tensors."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch.nn.functional as F

from mindspeed_tp.extras import Extras
from mindspeed_tp.layout import ModelShape

LAYERS = "decoder.layers."
WORDS, OUTPUT = "embedding.word_embeddings.weight", "output_layer.weight"


@dataclass(frozen=True)
class Architecture:
    shape: ModelShape
    layers: int
    max_positions: int
    epsilon: float
    tied: bool
    normalization: str = "RMSNorm"
    positions: str = "rope"
    bias: bool = False
    qkv_bias: bool = False
    qk_norm: bool = False
    zero_centered_norm: bool = False
    rotary_base: int = 10000
    rotary_percent: float = 1.0
    rotary_interleaved: bool = False
    #: Llama 3.1's scaling, which is the one that Megatron's own option means.
    rope_scaling: bool = False
    window: int | None = None
    attention_dropout: float = 0.0
    hidden_dropout: float = 0.0
    extras: Extras = field(default_factory=Extras)

    def config_options(self) -> dict[str, Any]:
        """For Megatron's `TransformerConfig`."""
        return {
            "num_layers": self.layers,
            "hidden_size": self.shape.hidden,
            "num_attention_heads": self.shape.heads,
            "num_query_groups": self.shape.groups,
            "kv_channels": self.shape.head_size,
            "ffn_hidden_size": self.shape.ffn,
            "gated_linear_unit": self.shape.gated,
            "activation_func": F.silu if self.shape.gated else F.gelu,
            "normalization": self.normalization,
            "layernorm_epsilon": self.epsilon,
            "layernorm_zero_centered_gamma": self.zero_centered_norm,
            "add_bias_linear": self.bias,
            "add_qkv_bias": self.qkv_bias,
            "qk_layernorm": self.qk_norm,
            "rotary_interleaved": self.rotary_interleaved,
            "window_size": self.window and (self.window - 1, 0),
            "attention_dropout": self.attention_dropout,
            "hidden_dropout": self.hidden_dropout,
        }

    def model_options(self) -> dict[str, Any]:
        """For Megatron's `GPTModel`."""
        return {
            "vocab_size": self.shape.vocabulary,
            "max_sequence_length": self.max_positions,
            "share_embeddings_and_output_weights": self.tied,
            "position_embedding_type": self.positions,
            "rotary_base": self.rotary_base,
            "rotary_percent": self.rotary_percent,
            "rope_scaling": self.rope_scaling,
        }

    def flags(self) -> list[str]:
        """For Megatron's `pretrain_gpt.py`."""
        shape, rope = self.shape, self.positions == "rope"
        values = {
            "num-layers": self.layers,
            "hidden-size": shape.hidden,
            "ffn-hidden-size": shape.ffn,
            "num-attention-heads": shape.heads,
            "kv-channels": shape.head_size,
            "group-query-attention": shape.groups != shape.heads,
            "num-query-groups": shape.groups != shape.heads and shape.groups,
            "padded-vocab-size": shape.vocabulary,
            "untie-embeddings-and-output-weights": not self.tied,
            "swiglu": shape.gated,
            "disable-bias-linear": not self.bias,
            "add-qkv-bias": self.qkv_bias and not self.bias,
            "qk-layernorm": self.qk_norm,
            "normalization": self.normalization,
            "norm-epsilon": self.epsilon,
            "apply-layernorm-1p": self.zero_centered_norm,
            "max-position-embeddings": self.max_positions,
            "position-embedding-type": self.positions,
            "rotary-base": rope and self.rotary_base,
            "rotary-percent": self.rotary_percent != 1 and self.rotary_percent,
            "rotary-interleaved": self.rotary_interleaved,
            "use-rope-scaling": self.rope_scaling,
            "window-size": f"{self.window - 1},0" if self.window else False,
            "attention-dropout": self.attention_dropout,
            "hidden-dropout": self.hidden_dropout,
        }
        words = []
        for name, value in values.items():
            if value is not False:
                words += [f"--{name}"] if value is True else [f"--{name}", str(value)]
        return words + self.extras.as_flags()

    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        """By checkpoint key. A key under `LAYERS` holds a stack of these, one for each layer."""
        shape, shapes = self.shape, {}
        hidden, size = shape.hidden, shape.head_size
        assert shape.vocabulary is not None

        def add(stem: str, weight: tuple[int, ...], bias: bool) -> None:
            shapes[f"{stem}weight"] = weight
            if bias:
                shapes[f"{stem}bias"] = weight[:1]

        attention, mlp = f"{LAYERS}self_attention.", f"{LAYERS}mlp."
        norms = {
            f"{attention}linear_qkv.layer_norm_": hidden,
            f"{mlp}linear_fc1.layer_norm_": hidden,
            "decoder.final_layernorm.": hidden,
        }
        if self.qk_norm:
            norms |= {f"{attention}q_layernorm.": size, f"{attention}k_layernorm.": size}
        if self.extras.embedding_norm:
            norms["embedding.finish.norm."] = hidden
        shapes[WORDS] = (shape.vocabulary, hidden)
        if self.positions == "learned_absolute":
            add("embedding.position_embeddings.", (self.max_positions, hidden), False)
        for stem, width in norms.items():
            add(stem, (width,), self.normalization == "LayerNorm")
        qkv = (shape.heads + 2 * shape.groups) * size
        add(f"{attention}linear_qkv.", (qkv, hidden), self.bias or self.qkv_bias)
        add(f"{attention}linear_proj.", (hidden, shape.heads * size), self.bias)
        add(f"{mlp}linear_fc1.", (shape.ffn * (1 + shape.gated), hidden), self.bias)
        add(f"{mlp}linear_fc2.", (hidden, shape.ffn), self.bias)
        if not self.tied:
            shapes[OUTPUT] = shapes[WORDS]
        return shapes
