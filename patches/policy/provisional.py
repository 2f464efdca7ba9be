"""The flags lead to a decision before a script has said which of their sizes its layers use.

`pretrain_vlm.py`, for one, replaces `--seq-length` just before it builds its model. So what the
decision has changed in the job is kept, and is taken back if that model can have stock's layers.
"""

from __future__ import annotations

import importlib
from argparse import Namespace
from dataclasses import dataclass, field

from mindspeed_tp.layout import ModelShape


@dataclass
class Provisional:
    flags: Namespace
    #: The model that the flags describe, without its vocabulary. None once it has been built.
    shape: ModelShape | None
    #: The flags that were changed, with the values that they had.
    stock_flags: dict[str, object] = field(default_factory=dict)
    #: From each vocabulary that was padded as on one rank to the size that stock gives it.
    stock_vocabularies: dict[int, int] = field(default_factory=dict)

    def change_flag(self, name: str, value: object) -> None:
        self.stock_flags[name] = getattr(self.flags, name)
        setattr(self.flags, name, value)

    def stock_vocabulary(self, padded: int) -> int:
        return self.stock_vocabularies.get(padded, padded)

    def take_back(self) -> None:
        stocks = dict(self.stock_flags)
        if padded := getattr(self.flags, "padded_vocab_size", None):
            stocks["padded_vocab_size"] = self.stock_vocabulary(padded)
        for holder in (self.flags, *_copies_of_the_flags()):
            vars(holder).update({name: stocks[name] for name in stocks if hasattr(holder, name)})


def _copies_of_the_flags() -> tuple[object, ...]:
    """Newer versions of Megatron keep a config of the run beside the flags."""
    variables = importlib.import_module("megatron.training.global_vars")
    run = getattr(variables, "_GLOBAL_RUN_CONFIG", None)
    return (run.checkpoint, run.tokenizer) if run else ()
