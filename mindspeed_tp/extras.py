"""Parts of Hugging Face models that Megatron has no option for."""

from __future__ import annotations

import argparse
from dataclasses import dataclass


@dataclass(frozen=True)
class Extras:
    tanh_gelu: bool = False
    alibi: bool = False
    embedding_norm: bool = False
    scale_embedding: bool = False
    #: The factor, the low and high frequency factors, and the original context length.
    llama3_rope: tuple[float, ...] | None = None

    @staticmethod
    def add_flags(group: argparse._ArgumentGroup) -> None:
        meanings = {
            "--tanh-gelu": "Activate with GELU's tanh form. With --swiglu, that makes it GeGLU.",
            "--alibi": "Add ALiBi's linear biases to attention.",
            "--embedding-norm": "Normalise the word embeddings.",
            "--scale-embedding": "Multiply the word embeddings by the root of the hidden size.",
        }
        for flag, meaning in meanings.items():
            group.add_argument(flag, action="store_true", help=meaning)
        group.add_argument(
            "--llama3-rope",
            nargs=4,
            type=float,
            metavar=("FACTOR", "LOW", "HIGH", "LENGTH"),
            help="Llama 3's RoPE scaling, with other numbers than --use-rope-scaling has.",
        )

    @classmethod
    def from_flags(cls, flags: argparse.Namespace) -> Extras:
        values = {name: getattr(flags, name, default) for name, default in vars(cls()).items()}
        values["llama3_rope"] = values["llama3_rope"] and tuple(values["llama3_rope"])
        return cls(**values)

    def as_flags(self) -> list[str]:
        words = []
        for name, value in vars(self).items():
            if value:
                words += [
                    f"--{name.replace('_', '-')}",
                    *([] if value is True else map(str, value)),
                ]
        return words
