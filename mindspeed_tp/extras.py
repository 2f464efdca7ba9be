"""Parts of Hugging Face models that Megatron has no option for."""

from __future__ import annotations

import argparse
from dataclasses import dataclass
from typing import Any

_UNPREFIXED = ("tanh_gelu", "alibi", "embedding_norm", "scale_embedding", "llama3_rope")


def name_in_args(field: str) -> str:
    """Returns a field's name in `args`. Most have a prefix, to avoid a script's own flags."""
    return field if field in _UNPREFIXED else f"mindspeed_tp_{field}"


@dataclass(frozen=True)
class Extras:
    tanh_gelu: bool = False
    alibi: bool = False
    embedding_norm: bool = False
    scale_embedding: bool = False
    #: The factor, the low and high frequency factors, and the original context length.
    llama3_rope: tuple[float, ...] | None = None
    output_norms: bool = False
    partial_yarn: bool = False
    no_query_norm: bool = False
    local_rotary_base: int | None = None
    final_logit_softcapping: float | None = None
    latent_norm_epsilon: float | None = None
    #: Megatron has this itself from 0.21 on.
    attn_logit_softcapping: float | None = None

    @staticmethod
    def add_flags(group: argparse._ArgumentGroup) -> None:
        meanings = {
            "--tanh-gelu": "Use the tanh form of GELU. With --swiglu, this gives GeGLU.",
            "--alibi": "Add ALiBi's linear biases to attention.",
            "--embedding-norm": "Normalise the word embeddings.",
            "--scale-embedding": "Multiply the word embeddings by sqrt(hidden size).",
        }
        for flag, meaning in meanings.items():
            group.add_argument(flag, action="store_true", help=meaning)
        group.add_argument(
            "--llama3-rope",
            nargs=4,
            type=float,
            metavar=("FACTOR", "LOW", "HIGH", "LENGTH"),
            help="Llama 3's RoPE scaling, like --use-rope-scaling but with all four values given.",
        )

    @classmethod
    def from_flags(cls, flags: argparse.Namespace) -> Extras:
        values: dict[str, Any] = {
            name: getattr(flags, name_in_args(name), default)
            for name, default in vars(cls()).items()
        }
        values["llama3_rope"] = values["llama3_rope"] and tuple(values["llama3_rope"])
        return cls(**values)

    def as_flags(self) -> list[str]:
        words = []
        for name, value in vars(self).items():
            if value:
                numbers = value if isinstance(value, tuple) else () if value is True else (value,)
                words += [f"--{name.replace('_', '-')}", *map(str, numbers)]
        return words
