"""The description of a model family: how to read its config, and what its tensors are called."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

from mindspeed_tp.hf.architecture import Settings
from mindspeed_tp.hf.config import Config
from mindspeed_tp.hf.sizes import ModelSizes
from mindspeed_tp.hf.transforms import Transform

#: Maps a Megatron module (its name ends in ".") or tensor to the Hugging Face modules or tensors
#: that it is made from, separated by spaces, and to the transform that joins them.
Sources = dict[str, tuple[str, Transform]]
#: Stands for the expert's number in a name.
EXPERT = "#"


@dataclass(frozen=True)
class Mtp:
    """What a family calls the tensors of multi-token prediction."""

    #: The Hugging Face module for each of Megatron's around the layers. `{first}` and `{last}`
    #: stand for the prefixes of the first and of the last layer in one depth.
    modules: dict[str, str]
    #: Whether its layers follow the model's own in one list. Or else they are `mtp.layers`.
    follows_the_layers: bool = False
    #: The key in config.json for the number of depths, if there is one.
    key: str = ""
    #: The tensors that each depth may repeat, with their keys in Megatron.
    copies: dict[str, str] = field(default_factory=dict)

    @property
    def has_one_depth(self) -> bool:
        return "{first}" not in self.modules["eh_proj"]


@dataclass(frozen=True)
class Family:
    title: str
    model_class: str
    #: Reads everything but the sizes from the config.
    read: Callable[[Config, ModelSizes], Settings]
    modules: Sources
    #: Overrides `modules` for files that have separate tensors for each expert.
    per_expert: Sources = field(default_factory=dict)
    #: The prefix of all names except `lm_head`. Some published files leave it out.
    base: str = "model."
    #: A prefix that other files have in its place.
    other_base: str = ""
    layer: str = "layers"
    mtp: Mtp | None = None
    #: Shown in the docs' table of families.
    notes: str = ""

    def sources(
        self, name: str, prefix: str, fused_experts: bool
    ) -> tuple[tuple[str, ...], Transform]:
        """Returns the Hugging Face names for Megatron's tensor `name`, and their transform."""
        table = self.modules if fused_experts else self.modules | self.per_expert
        if name in table:
            tensors, transform = table[name]
            return tuple(prefix + each for each in tensors.split()), transform
        stem, _, leaf = name.rpartition(".")
        modules, transform = table[f"{stem}."]
        return tuple(f"{prefix}{each}.{leaf}" for each in modules.split()), transform
