"""Pairs each of Megatron's tensors with the Hugging Face tensors that it is made from."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from mindspeed_tp.errors import UnsupportedError
from mindspeed_tp.hf.architecture import LAYERS, OUTPUT, WORDS, Architecture
from mindspeed_tp.hf.config_reader import ConfigReader, refusal
from mindspeed_tp.hf.families import FAMILIES
from mindspeed_tp.hf.families.family import Family
from mindspeed_tp.hf.transforms import SAME, Transform
from mindspeed_tp.layout import ModelShape
from mindspeed_tp.layout.alternatives import round_up
from mindspeed_tp.layout.limits import require_at_most

LM_HEAD = "lm_head.weight"
_MAX_ELEMENTS = 2**48  # In one tensor. Far beyond it, torch's count of bytes overflows.


@dataclass(frozen=True)
class Entry:
    """One of Megatron's tensors; for a key that stacks layers, one layer's."""

    key: str
    layer: int | None
    shape: tuple[int, ...]
    names: tuple[str, ...]
    transform: Transform
    model: ModelShape

    def join(self, read: Callable[[str], Tensor]) -> Tensor:
        return self.transform.join([read(name) for name in self.names], self.model)

    def split(self, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
        return zip(self.names, self.transform.split(tensor, self.model), strict=True)

    def hf_shapes(self) -> dict[str, tuple[int, ...]]:
        return {
            name: tuple(t.shape) for name, t in self.split(torch.empty(self.shape, device="meta"))
        }


@dataclass(frozen=True)
class Mapping:
    family: Family
    architecture: Architecture

    @classmethod
    def of(cls, config: dict[str, Any]) -> Mapping:
        kind, classes = config.get("model_type"), config.get("architectures") or []
        if not isinstance(classes, list):
            raise refusal("architectures", classes, "a list of names")
        family, names = FAMILIES.get(str(kind)), [str(name) for name in classes]
        # Bloom's published configs name the model without its tied head.
        if family is None or set(names) - {family.model_class, "BloomModel"}:
            known = ", ".join(each.model_class for each in FAMILIES.values())
            raise UnsupportedError(
                f"The architecture {', '.join(names) or kind} (model_type {kind!r}) is not "
                f"supported. These are: {known}."
            )
        reader = ConfigReader(config)
        architecture = family.read(reader)
        reader.refuse_unread_fields()
        for key, shape in architecture.tensor_shapes().items():
            require_at_most(_MAX_ELEMENTS, math.prod(shape), f"By config.json, the size of {key}")
        return cls(family, architecture)

    def entries(self, with_base: bool = True) -> list[Entry]:
        """In the model's order."""
        model, base, entries = self.architecture, self.family.base if with_base else "", []
        for key, shape in model.tensor_shapes().items():
            if key == OUTPUT:
                entries.append(Entry(key, None, shape, (LM_HEAD,), SAME, model.shape))
                continue
            leaf = "bias" if key.endswith("bias") else "weight"
            modules, transform = self.family.modules[key.removesuffix(leaf)]
            for layer in range(model.layers) if key.startswith(LAYERS) else [None]:
                prefix = base if layer is None else f"{base}{self.family.layer}.{layer}."
                names = tuple(f"{prefix}{module}.{leaf}" for module in modules.split())
                entries.append(Entry(key, layer, shape, names, transform, model.shape))
        return sorted(entries, key=lambda entry: -1 if entry.layer is None else entry.layer)

    def check_fits(
        self, shapes: dict[str, tuple[int, ...]], holder: str, multiple: int = 128
    ) -> None:
        """`shapes` has Megatron's whole tensors by key. Only the vocabulary may differ, by
        the padding that Megatron adds with `multiple` for some TP size.
        """
        model, problems = self.architecture, []
        expected = model.tensor_shapes()
        paddings = {
            round_up(expected[WORDS][0], unit * ranks)
            for unit in (1, multiple)
            for ranks in range(1, model.shape.heads + 1)
        }
        for key in sorted(expected.keys() | shapes.keys()):
            found, wanted = shapes.get(key), expected.get(key)
            if wanted and key.startswith(LAYERS):
                wanted = (model.layers, *wanted)
            if found and wanted and key in (WORDS, OUTPUT) and found[0] in paddings:
                found = (wanted[0], *found[1:])
            if found != wanted:
                problems.append(f"{key} is {found or 'absent'}, not {wanted or 'absent'}")
        if problems:
            raise ValueError(f"{holder} does not fit the config.json: {'; '.join(problems[:4])}.")
