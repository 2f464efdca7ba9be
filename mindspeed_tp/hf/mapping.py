"""Pairs each of Megatron's tensors with the Hugging Face tensors that it is made from."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from mindspeed_tp.errors import UnsupportedError
from mindspeed_tp.hf import completion, norm_keys, published, size_keys, tensors
from mindspeed_tp.hf.architecture import Architecture
from mindspeed_tp.hf.config import Config
from mindspeed_tp.hf.entry import Entry, as_stored
from mindspeed_tp.hf.families import FAMILIES
from mindspeed_tp.hf.families.family import EXPERT, Family
from mindspeed_tp.hf.naming import LM_HEAD, Naming
from mindspeed_tp.hf.tensors import (
    EXPERTS,
    LAYERS,
    MTP_LAYERS,
    OUTPUT,
    WORDS,
    Shapes,
    require_shapes,
)
from mindspeed_tp.hf.transforms import SAME
from mindspeed_tp.layout import patterns
from mindspeed_tp.layout.alternatives import round_up
from mindspeed_tp.layout.limits import require_at_most

_MAX_ELEMENTS = 2**48  # In one tensor. Far beyond it, torch's count of bytes overflows.
_MAX_EXPERTS = 500_000  # In all layers together.


@dataclass(frozen=True)
class Mapping:
    """How the model of one config.json corresponds to Megatron's options and tensors."""

    family: Family
    architecture: Architecture
    #: The config.json of the converted model, without the parts that are left out.
    config: dict[str, Any] = field(compare=False)

    @classmethod
    def of(cls, written: dict[str, Any]) -> Mapping:
        """Returns the mapping without multi-token prediction, which only the tensors can show."""
        trimmed = published.trimmed_config(written)
        family, config = _family_of(trimmed), completion.completed(trimmed)
        model = size_keys.read(config, size_keys.KEYS[trimmed["model_type"]])
        if model.shape.heads % model.shape.groups:
            heads = model.shape.heads
            raise config.unsupported("num_key_value_heads", f"a divisor of its {heads} heads")
        for mixer in model.shape.mixers:
            mixer.check()
        architecture = Architecture.of(model, family.read(config, model))
        completion.refuse_unread_fields(config, trimmed["model_type"])
        _require_within_limits(architecture)
        return cls(family, architecture, trimmed).with_mtp(0)

    def with_mtp(self, layers: int) -> Mapping:
        """Returns the mapping with that many depths of multi-token prediction."""
        mtp = self.family.mtp
        if layers and (mtp is None or (layers > 1 and mtp.has_one_depth)):
            raise UnsupportedError(
                f"The model has mtp_num_layers={layers}, but {self.family.title} has a place for "
                f"{'one layer' if mtp else 'no layer'} of multi-token prediction. Train with "
                "fewer, or keep the model in Megatron."
            )
        sizes = self.architecture.sizes
        if layers and patterns.EXPERTS in sizes.mtp_pattern and not sizes.shape.experts:
            raise UnsupportedError("Multi-token prediction has experts, though the model has none.")
        count = {mtp.key: layers} if mtp and mtp.key and (layers or mtp.key in self.config) else {}
        architecture = self.architecture.with_mtp(layers)
        return replace(self, architecture=architecture, config=self.config | count)

    def entries(self, naming: Naming, stored: Collection[str] = ()) -> list[Entry]:
        """Lists all entries in the model's order, under the keys in `stored` or else TE's."""
        model, base, entries = self.architecture, naming.prefix(self.family), []
        sizes = model.sizes
        for key, shape in tensors.outside_the_layers(model).items():
            head = (LM_HEAD,), SAME
            names, transform = head if key == OUTPUT else self.family.sources(key, base, True)
            entries.append(Entry(key, (), (), shape, names, None, transform, sizes.shape))
        are_alike = len(set(sizes.kinds)) == 1 and not (sizes.pattern or sizes.shape.mixers)
        stacks = are_alike and not any(map(tensors.names_its_layer, stored))
        for number, kind in enumerate(sizes.kinds):
            key = LAYERS if stacks else f"{LAYERS}{number}."
            prefix = f"{base}{self.family.layer}.{number}."
            found = self._of_layer(kind, key, prefix, naming.fused_experts, stored)
            entries += (each.stacked(number, sizes.layers) if stacks else each for each in found)
        for depth in range(sizes.mtp_layers):
            entries += self._of_mtp(depth, naming, stored)
        return entries

    def copies(self, naming: Naming) -> dict[str, str]:
        """Maps each Hugging Face tensor that only repeats another one to Megatron's key for it."""
        found, sizes = {LM_HEAD: WORDS} if naming.tied_copy else {}, self.architecture.sizes
        for depth in range(0 if naming.no_mtp_copies else sizes.mtp_layers):
            assert self.family.mtp
            first, *_ = self._mtp_prefixes(depth, naming)
            for name, key in self.family.mtp.copies.items():
                found[first + name] = WORDS if sizes.tied else key
        return found

    def _mtp_prefixes(self, depth: int, naming: Naming) -> list[str]:
        """Returns how the Hugging Face names of each layer in this depth start."""
        family, sizes = self.family, self.architecture.sizes
        stem, count = "mtp.layers", len(sizes.mtp_kinds)
        first = depth * count
        if family.mtp and family.mtp.follows_the_layers:
            stem, first = naming.prefix(family) + family.layer, first + sizes.layers
        return [f"{stem}.{first + number}." for number in range(count)]

    def _of_mtp(self, depth: int, naming: Naming, stored: Collection[str]) -> Iterator[Entry]:
        assert self.family.mtp
        sizes, key = self.architecture.sizes, f"{MTP_LAYERS}{depth}."
        prefixes = self._mtp_prefixes(depth, naming)
        for name, shape in tensors.around_an_mtp_layer(self.architecture).items():
            module = self.family.mtp.modules[name.removesuffix(".weight")]
            names = (f"{module.format(first=prefixes[0], last=prefixes[-1])}.weight",)
            yield Entry(key + name, (), (), shape, names, None, SAME, sizes.shape)
        for number, (kind, prefix) in enumerate(zip(sizes.mtp_kinds, prefixes, strict=True)):
            inner = f"mtp_model_layer.layers.{number}." if sizes.pattern else "transformer_layer."
            yield from self._of_layer(kind, key + inner, prefix, naming.fused_mtp_experts, stored)

    def _of_layer(
        self, kind: str, stem: str, prefix: str, fused_experts: bool, stored: Collection[str]
    ) -> Iterator[Entry]:
        """Its keys start with `stem` in Megatron, and its names with `prefix` in Hugging Face."""
        model = self.architecture
        for name, shape in tensors.in_a_layer(model, kind).items():
            key = norm_keys.as_stored(stem + tensors.as_te_stores(name, model, kind), stored)
            names, transform = self.family.sources(name, prefix, fused_experts)
            rest = transform, model.sizes.shape, tensors.sections_of(name, model)
            if not name.startswith(EXPERTS):
                yield Entry(key, (), (), shape, names, None, *rest)
                continue
            for expert in range(count := model["num_moe_experts"]):
                own = tuple(each.replace(EXPERT, str(expert)) for each in names)
                row = expert if own == names else None
                yield Entry(key, (count,), (expert,), shape, own, row, *rest)

    def check_fits(self, shapes: Shapes, holder: str, multiple: int = 128) -> None:
        """Raises unless `shapes`, Megatron's unsplit shapes by key, are those of this config.

        The vocabulary may be padded as Megatron pads it with `multiple` at some TP size.
        `holder` names the checkpoint or model in the error.
        """
        entries = as_stored(self.entries(Naming(), shapes))
        expected = {each.key: each.stack + each.shape for each in entries}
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
    shapes = tensors.outside_the_layers(model)
    for kind in dict.fromkeys(model.sizes.kinds):
        shapes |= tensors.in_a_layer(model, kind)
    for key, shape in shapes.items():
        require_at_most(_MAX_ELEMENTS, math.prod(shape), f"In config.json, the size of {key}")
