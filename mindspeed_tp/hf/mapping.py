"""Pairs each of Megatron's tensors with the Hugging Face tensors that it is made from."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mindspeed_tp.errors import UnsupportedError
from mindspeed_tp.hf import completion, norm_keys, published, sizes, tensors
from mindspeed_tp.hf.architecture import Architecture
from mindspeed_tp.hf.config import Config
from mindspeed_tp.hf.families import FAMILIES
from mindspeed_tp.hf.families.family import EXPERT, Family
from mindspeed_tp.hf.tensors import EXPERTS, LAYERS, OUTPUT, WORDS, Shapes, require_shapes
from mindspeed_tp.hf.transforms import SAME, Transform
from mindspeed_tp.layout import ModelShape
from mindspeed_tp.layout.alternatives import round_up
from mindspeed_tp.layout.limits import require_at_most

LM_HEAD = "lm_head.weight"
_MAX_ELEMENTS = 2**48  # In one tensor. Far beyond it, torch's count of bytes overflows.
_MAX_EXPERTS = 500_000  # In all layers together.


class Naming(NamedTuple):
    """Which of its family's naming conventions a model's files follow."""

    #: Whether the names start with `Family.base`.
    base: bool = True
    #: Whether a tied output layer is stored too.
    tied_copy: bool = False
    #: Whether one tensor holds all experts of a layer.
    fused_experts: bool = False


@dataclass(frozen=True)
class Entry:
    """One layer's (or one expert's) part of a Megatron tensor, with its Hugging Face tensors."""

    #: The key in a checkpoint.
    key: str
    #: The numbers of layers and of experts that the key stacks along its leading axes.
    stack: tuple[int, ...]
    #: This entry's index along those axes.
    place: tuple[int, ...]
    shape: tuple[int, ...]
    #: The Hugging Face tensors that it is made from.
    names: tuple[str, ...]
    #: The expert's index in those tensors, if they hold all experts of the layer.
    row: int | None
    transform: Transform = field(compare=False)
    model: ModelShape = field(compare=False)

    def split(self, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
        return zip(self.names, self.transform.split(tensor, self.model), strict=True)

    def hf_shapes(self) -> Shapes:
        experts = () if self.row is None else self.stack[-1:]
        shapes = _split_shapes(self.transform, self.shape, self.model)
        return {name: (*experts, *shape) for name, shape in zip(self.names, shapes, strict=True)}


@lru_cache
def _split_shapes(transform: Transform, shape: tuple[int, ...], model: ModelShape) -> list[Any]:
    return [part.shape for part in transform.split(torch.empty(shape, device="meta"), model)]


@dataclass(frozen=True)
class Mapping:
    """How the model of one config.json corresponds to Megatron's options and tensors."""

    family: Family
    architecture: Architecture
    #: The config.json of the converted model, without the parts that are left out.
    config: dict[str, Any] = field(compare=False)

    @classmethod
    def of(cls, written: dict[str, Any]) -> Mapping:
        trimmed = published.trimmed_config(written)
        family, config = _family_of(trimmed), completion.completed(trimmed)
        model = sizes.read(config, sizes.KEYS[trimmed["model_type"]])
        if model.shape.heads % model.shape.groups:
            heads = model.shape.heads
            raise config.unsupported("num_key_value_heads", f"a divisor of its {heads} heads")
        architecture = Architecture.of(model, family.read(config, model))
        completion.refuse_unread_fields(config, trimmed["model_type"])
        _require_within_limits(architecture)
        return cls(family, architecture, trimmed)

    def entries(self, naming: Naming, stored: Collection[str] | None = None) -> list[Entry]:
        """Lists all entries in the model's order, under the keys in `stored` or else TE's."""
        model = self.architecture
        kinds = model.sizes.fields.get("moe_layer_freq", [0] * model.sizes.layers)
        stacks = len(set(kinds)) == 1
        if stored is not None:
            stacks = stacks and not any(map(tensors.names_its_layer, stored))
        base, entries = self.family.base if naming.base else "", []
        for key, shape in tensors.outside_the_layers(model).items():
            head = (LM_HEAD,), SAME
            names, transform = head if key == OUTPUT else self.family.sources(key, base, True)
            entries.append(Entry(key, (), (), shape, names, None, transform, model.sizes.shape))
        for layer, kind in enumerate(kinds):
            entries += self._of_layer(layer, bool(kind), stacks, naming, stored or ())
        return entries

    def _of_layer(
        self, layer: int, has_experts: bool, stacks: bool, naming: Naming, stored: Collection[str]
    ) -> Iterator[Entry]:
        model, family = self.architecture, self.family
        prefix = f"{family.base if naming.base else ''}{family.layer}.{layer}."
        stack, place = ((model.sizes.layers,), (layer,)) if stacks else ((), ())
        for name, shape in tensors.in_a_layer(model, has_experts).items():
            key = tensors.as_te_stores(name, model, has_experts)
            key = norm_keys.as_stored(LAYERS + key if stacks else f"{LAYERS}{layer}.{key}", stored)
            names, transform = family.sources(name, prefix, naming.fused_experts)
            rest = transform, model.sizes.shape
            if not name.startswith(EXPERTS):
                yield Entry(key, stack, place, shape, names, None, *rest)
                continue
            for expert in range(count := model["num_moe_experts"]):
                own = tuple(each.replace(EXPERT, str(expert)) for each in names)
                row = expert if own == names else None
                yield Entry(key, (*stack, count), (*place, expert), shape, own, row, *rest)

    def check_fits(self, shapes: Shapes, holder: str, multiple: int = 128) -> None:
        """Raises unless `shapes`, Megatron's unsplit shapes by key, are those of this config.

        The vocabulary may be padded as Megatron pads it with `multiple` at some TP size.
        `holder` names the checkpoint or model in the error.
        """
        expected = {each.key: each.stack + each.shape for each in self.entries(Naming(), shapes)}
        paddings = {
            round_up(expected[WORDS][0], unit * ranks)
            for unit in (1, multiple)
            for ranks in range(1, self.architecture.sizes.shape.heads + 1)
        }
        unpadded = {
            key: (expected[key][0], *shapes[key][1:])
            for key in {WORDS, OUTPUT} & shapes.keys() & expected.keys()
            if shapes[key][0] in paddings
        }
        require_shapes(shapes | unpadded, expected, f"{holder} does not fit the config.json")


def _family_of(config: dict[str, Any]) -> Family:
    kind, classes = config.get("model_type"), config.get("architectures") or []
    if not isinstance(classes, list):
        raise Config(Path("config.json"), config).unsupported("architectures", "a list of names")
    family, names = FAMILIES.get(str(kind)), [str(name) for name in classes]
    # Bloom's published configs name the model without its tied head.
    if family is None or set(names) - {family.model_class, "BloomModel"}:
        known = ", ".join(each.model_class for each in FAMILIES.values())
        raise UnsupportedError(
            f"The architecture {', '.join(names) or kind} (model_type {kind!r}) is not "
            f"supported. The supported ones are: {known}."
        )
    return family


def _require_within_limits(model: Architecture) -> None:
    experts = model.sizes.expert_layers * (model["num_moe_experts"] or 0)
    require_at_most(_MAX_EXPERTS, experts, "config.json's number of experts in all layers")
    shapes = tensors.outside_the_layers(model) | tensors.in_a_layer(model, False)
    for key, shape in (shapes | tensors.in_a_layer(model, experts > 0)).items():
        require_at_most(_MAX_ELEMENTS, math.prod(shape), f"In config.json, the size of {key}")
