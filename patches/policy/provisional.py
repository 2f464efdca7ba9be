"""The decision that is made from the flags, before the model is built, and how to undo it.

A script may change a size afterwards, as `pretrain_vlm.py` does with `--seq-length`. If the model
then suits stock's layers, the flags and the padded vocabulary get stock's values back.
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
    #: Maps each vocabulary size that was padded as for TP=1 to the size that stock pads it to.
    stock_vocabularies: dict[int, int] = field(default_factory=dict)

    def change_flag(self, name: str, value: object) -> None:
        self.stock_flags[name] = getattr(self.flags, name)
        setattr(self.flags, name, value)

    def stock_vocabulary(self, padded: int) -> int:
        return self.stock_vocabularies.get(padded, padded)

    def restore_stock_flags(self) -> None:
        values = dict(self.stock_flags)
        if padded := getattr(self.flags, "padded_vocab_size", None):
            values["padded_vocab_size"] = self.stock_vocabulary(padded)
        for holder in (self.flags, *_copies_of_the_flags()):
            vars(holder).update({name: values[name] for name in values if hasattr(holder, name)})


def _copies_of_the_flags() -> tuple[object, ...]:
    """Newer versions of Megatron keep a config of the run beside the flags."""
    variables = importlib.import_module("megatron.training.global_vars")
    run = getattr(variables, "_GLOBAL_RUN_CONFIG", None)
    return (run.checkpoint, run.tokenizer) if run else ()
