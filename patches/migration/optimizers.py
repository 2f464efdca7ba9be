"""Reorders and reshards an optimizer's per-rank state, which lists parameters by position."""

from __future__ import annotations

import operator
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from mindspeed_tp.errors import UnsupportedError
from mindspeed_tp_patches.migration import names
from mindspeed_tp_patches.migration.names import Reshard
from mindspeed_tp_patches.migration.vocabulary import Vocabulary


@dataclass
class StoredOrder:
    """The order and the split of the parameters in an optimizer's stored state."""

    chunks: list[Module]
    #: Whether the state is in the local spec's order, while the models have TE's shape.
    is_local_order: bool
    #: The vocabularies in the state that layout version 1 may have split otherwise.
    vocabularies: list[Vocabulary]

    @classmethod
    def of(
        cls,
        chunks: list[Module],
        parameters: Collection[Parameter],
        is_local_order: bool,
        may_be_version_1: bool,
    ) -> StoredOrder:
        parts = [part for chunk in chunks for part in chunk.modules() if may_be_version_1]
        vocabularies = [
            vocabulary
            for vocabulary in filter(None, map(Vocabulary.of, parts))
            if any(each in parameters for each in vocabulary.parameters.values())
        ]
        return cls(chunks, is_local_order, vocabularies)

    @cached_property
    def local_parameters(self) -> dict[Parameter, Reshard | None]:
        return dict(chain(*(names.local_parameters(chunk).items() for chunk in self.chunks)))

    def in_local_order(self, parameters: list[Parameter]) -> list[Parameter]:
        """Returns the list in the local spec's order. Each model's part is reordered separately."""
        places = {parameter: n for n, parameter in enumerate(parameters)}
        local = list(parameters)
        for chunk in self.chunks:
            members = places.keys() & set(chunk.parameters())
            moved = [each for each in self.local_parameters if each in members]
            for place, parameter in zip(sorted(map(places.__getitem__, moved)), moved, strict=True):
                local[place] = parameter
        return local

    def is_in_a_models_order(self, parameters: list[Parameter]) -> bool:
        """Returns whether they follow `model.parameters()` of TE's spec or of the local one."""
        places = {parameter: n for n, parameter in enumerate(parameters)}
        of_chunks = (
            [places[p] for p in chunk.parameters() if p in places] for chunk in self.chunks
        )
        is_current = all(each == sorted(each) for each in of_chunks)
        return is_current or all(map(operator.is_, self.in_local_order(parameters), parameters))

    def as_stored(self, parameters: list[Parameter]) -> list[Parameter]:
        return self.in_local_order(parameters) if self.is_local_order else parameters

    def split_as_stored(self) -> dict[Parameter, Reshard]:
        """Returns the parameters that are now whole, but are split in the stored state."""
        found = self.local_parameters.items() if self.is_local_order else ()
        return {parameter: shards for parameter, shards in found if shards}

    def reordered(self, optimizer: Any, inner: dict, main: list | None) -> tuple[dict, Any]:
        """Migrates the inner torch optimizer's state, and `main`, the float32 master weights."""
        half_groups = getattr(optimizer, "float16_groups", [])
        copies = getattr(optimizer, "fp32_from_float16_groups", [])
        of_model = dict(zip(chain(*copies), chain(*half_groups), strict=True))
        groups = [
            [of_model.get(each, each) for each in group["params"]]
            for group in optimizer.optimizer.param_groups
        ]
        of_copies = {} if main is None else self._by_parameter(half_groups, main)
        state, of_copies = self.moved(groups, inner, of_copies)
        main = main and [[of_copies[p] for p in group] for group in half_groups]
        return inner | {"state": state}, main

    def moved(
        self,
        groups: list[list[Parameter]],
        saved: dict[str, Any],
        copies: dict[Parameter, Tensor] | None = None,
    ) -> tuple[dict, dict[Parameter, Tensor]]:
        """Returns a torch optimizer's `state`, and `copies`, in the current order and split."""
        numbers, copies = [group["params"] for group in saved["param_groups"]], copies or {}
        sources = self._by_parameter(groups, numbers)
        entries = {each: saved["state"][n] for each, n in sources.items() if n in saved["state"]}
        moves = self.split_as_stored()
        for vocabulary in self.vocabularies:
            own = vocabulary.parameters.values()
            values = (
                v for each in own for v in (copies.get(each), *entries.get(each, {}).values())
            )
            if (first := next(filter(_has_rows, values), None)) is not None:
                moves |= vocabulary.shards_for_rows(len(first))

        def move(parameter: Parameter, value: Any) -> Any:
            reshard = moves.get(parameter)
            return reshard.move(value) if reshard and _has_rows(value) else value

        state = {key: value for key, value in saved["state"].items() if not isinstance(key, int)}
        for parameter, number in zip(chain(*groups), chain(*numbers), strict=True):
            if parameter in entries:
                state[number] = {name: move(parameter, v) for name, v in entries[parameter].items()}
        return state, {parameter: move(parameter, value) for parameter, value in copies.items()}

    def _by_parameter(
        self, groups: list[list[Parameter]], stored: list[list]
    ) -> dict[Parameter, Any]:
        """Maps each parameter to its item in `stored`, which has a list for each group."""
        sizes, stored_sizes = list(map(len, groups)), list(map(len, stored))
        if sizes != stored_sizes:
            raise mismatch(f"groups of {stored_sizes} parameters, where this job's have {sizes}")
        return dict(zip(chain(*map(self.as_stored, groups)), chain(*stored), strict=True))


def _has_rows(value: Any) -> bool:
    return torch.is_tensor(value) and value.dim() > 0


def mismatch(what: str) -> UnsupportedError:
    return UnsupportedError(
        f"The optimizer state is in a per-rank format, and has {what}. Resume with the settings "
        "that saved it, or load the weights alone (--no-load-optim)."
    )
