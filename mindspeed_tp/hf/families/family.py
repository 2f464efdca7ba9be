"""What is known of a family of models."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

from mindspeed_tp.hf.architecture import Settings
from mindspeed_tp.hf.config import Config
from mindspeed_tp.hf.sizes.model import ModelSizes
from mindspeed_tp.hf.transforms import Transform

#: For one of Megatron's modules, the modules that it is made from, and how. For a tensor's whole
#: name, the tensors.
Sources = dict[str, tuple[str, Transform]]
#: In a name, it stands for the expert's number.
EXPERT = "#"


@dataclass(frozen=True)
class Family:
    title: str
    model_class: str
    #: Reads all but the sizes.
    read: Callable[[Config, ModelSizes], Settings]
    modules: Sources
    #: What differs in files that have a tensor for each expert.
    one_by_one: Sources = field(default_factory=dict)
    #: What the names start with, but for `lm_head`. Some published files leave it out.
    base: str = "model."
    layer: str = "layers"
    #: For the table in the docs.
    notes: str = ""

    def sources(
        self, name: str, prefix: str, fused_experts: bool
    ) -> tuple[tuple[str, ...], Transform]:
        table = self.modules if fused_experts else self.modules | self.one_by_one
        if name in table:
            tensors, transform = table[name]
            return tuple(prefix + each for each in tensors.split()), transform
        stem, _, leaf = name.rpartition(".")
        modules, transform = table[f"{stem}."]
        return tuple(f"{prefix}{each}.{leaf}" for each in modules.split()), transform
