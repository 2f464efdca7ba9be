"""What is known of a family of models."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from mindspeed_tp.hf.architecture import LAYERS, Architecture
from mindspeed_tp.hf.config_reader import ConfigReader
from mindspeed_tp.hf.transforms import Transform

ATTENTION, MLP = f"{LAYERS}self_attention.", f"{LAYERS}mlp."


@dataclass(frozen=True)
class Family:
    model_class: str
    read: Callable[[ConfigReader], Architecture]
    #: What the names start with, but for `lm_head`. Some published files leave it out.
    base: str
    layer: str
    #: For the stem of each checkpoint key: the modules that it is made from, and how.
    modules: dict[str, tuple[str, Transform]]
