"""Per-rank optimizer state goes by the parameters' order and cut, and both have changed.

State in the order of TE's spec has a mark in its parameter groups, or else comes from stock with
TE. State for a vocabulary that does not divide has the layout's version there, or else is of 1.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any

import torch
from megatron.core.dist_checkpointing.mapping import LocalNonpersistentObject
from megatron.core.optimizer.optimizer import MegatronOptimizer
from torch import Tensor
from torch.nn import Module, Parameter

from mindspeed_tp.errors import UnsupportedError
from mindspeed_tp.layout.planner import LAYOUT_VERSION
from mindspeed_tp_patches.engine import Call, patch
from mindspeed_tp_patches.migration import names
from mindspeed_tp_patches.migration.names import Shards
from mindspeed_tp_patches.migration.vocabulary import VERSION, Vocabulary, uneven_split
from mindspeed_tp_patches.migration.weights import History

MARK = "mindspeed_tp_in_tes_order"
#: In a state that was read from a distributed checkpoint: `BY_NAME`, or else whether it is in the
#: former order.
VERDICT = "mindspeed_tp_is_former"
BY_NAME = "by name"


@dataclass
class Order:
    """How an optimizer's state may have been stored. Megatron's keep it as `tp_order`."""

    chunks: list[Module]
    #: One for each model that has TE's shape.
    histories: list[History]
    #: Those of which this optimizer has a parameter.
    vocabularies: list[Vocabulary]
    #: For the state that was loaded last. A distributed optimizer's buffers may follow later.
    is_former: bool = False
    may_be_version_1: bool = False

    @classmethod
    def of(cls, chunks: list[Module], parameters: Collection[Parameter]) -> Order:
        parts = [part for chunk in chunks for part in chunk.modules()]
        histories = [vars(part)["tp_history"] for part in parts if "tp_history" in vars(part)]
        vocabularies = [
            vocabulary
            for vocabulary in filter(None, map(Vocabulary.of, parts))
            if any(each in parameters for each in vocabulary.parameters.values())
        ]
        return cls(list(chunks), histories, vocabularies)

    @cached_property
    def former_parameters(self) -> dict[Parameter, Shards | None]:
        """All of the chunks' parameters, in the former order."""
        return dict(chain(*(names.former_parameters(chunk).items() for chunk in self.chunks)))

    @property
    def differs(self) -> bool:
        return self.is_former or self.may_be_version_1

    @property
    def had_former_names(self) -> bool:
        return any(history.had_former_names for history in self.histories)

    def formerly(self, parameters: list[Parameter]) -> list[Parameter]:
        """The same list in the former order. Each model's parameters share out their places."""
        places = {parameter: n for n, parameter in enumerate(parameters)}
        former = list(parameters)
        for chunk in self.chunks:
            members = places.keys() & set(chunk.parameters())
            moved = [each for each in self.former_parameters if each in members]
            for place, parameter in zip(sorted(map(places.__getitem__, moved)), moved, strict=True):
                former[place] = parameter
        return former

    def is_in_a_models_order(self, parameters: list[Parameter]) -> bool:
        """Whether they come as `model.parameters()` gives them, or as it used to."""
        places = {parameter: n for n, parameter in enumerate(parameters)}
        of_chunks = (
            [places[p] for p in chunk.parameters() if p in places] for chunk in self.chunks
        )
        is_todays = all(each == sorted(each) for each in of_chunks)
        return is_todays or list(map(id, self.formerly(parameters))) == list(map(id, parameters))

    def as_stored(self, parameters: list[Parameter]) -> list[Parameter]:
        return self.formerly(parameters) if self.is_former else parameters

    def split_as_stored(self) -> dict[Parameter, Shards]:
        """The parameters that are now whole, but are split in the state that is being loaded."""
        found = self.former_parameters.items() if self.is_former else ()
        return {parameter: shards for parameter, shards in found if shards}


def order_of(optimizer: object) -> Order | None:
    return vars(optimizer).get("tp_order")


@patch(
    "megatron.core.optimizer:_get_megatron_optimizer_based_on_param_groups",
    reason="Its state does not say in which order the parameters were, nor how they were cut.",
)
def build_optimizer(
    call: Call, model_chunks: list[Module], param_groups: list[dict]
) -> MegatronOptimizer:
    parameters = {each for group in param_groups or () for each in group["params"]}
    optimizer = call()
    if isinstance(optimizer, MegatronOptimizer) and optimizer.optimizer is not None:
        optimizer.tp_order = optimizer.optimizer.tp_order = Order.of(model_chunks, parameters)
        mark(optimizer)
    return optimizer


def mark(optimizer: MegatronOptimizer) -> None:
    """Also after each load, which replaces the groups."""
    if (order := order_of(optimizer)) is None:
        return
    is_uneven = any(uneven_split(part) for chunk in order.chunks for part in chunk.modules())
    for group in optimizer.optimizer.param_groups:
        group.pop(MARK, None), group.pop(VERSION, None)
        if order.histories:
            group[MARK] = True
        if is_uneven:
            group[VERSION] = LAYOUT_VERSION


@patch(
    "megatron.core.dist_checkpointing.optimizer:optim_state_to_sharding_state",
    reason="State that is stored by name needs no new order.",
)
def by_name(call: Call, optim_state_dict: dict) -> None:
    call()
    optim_state_dict[VERDICT] = LocalNonpersistentObject(BY_NAME)


def note_order(optimizer: MegatronOptimizer, groups: list[dict], verdict: object) -> Order | None:
    """Before a load. Returns the optimizer's `Order` if the state may have another order or cut."""
    if (order := order_of(optimizer)) is None:
        return None
    order.is_former = order.may_be_version_1 = False
    if verdict == BY_NAME:
        return None
    require_tes_shape_for(groups, order)
    if isinstance(verdict, bool):
        order.is_former = verdict
    elif not any(MARK in group for group in groups):
        order.is_former = not all(history.loaded_from_te for history in order.histories)
    order.may_be_version_1 = may_be_version_1(order, groups)
    return order if order.differs else None


def may_be_version_1(order: Order, groups: list[dict]) -> bool:
    return bool(order.vocabularies) and not any(VERSION in group for group in groups)


def require_tes_shape_for(groups: list[dict], order: Order) -> None:
    if not order.histories and any(group.get(MARK) for group in groups):
        raise UnsupportedError(
            "This optimizer state is per rank, and in the order of TE's spec, but the model has "
            "another spec. Resume with TE's, and save as torch_dist with "
            "--dist-ckpt-optim-fully-reshardable; or load the weights alone (--no-load-optim)."
        )


def reordered(optimizer: Any, order: Order, inner: dict, main: list | None) -> tuple[dict, Any]:
    """The state of the torch optimizer inside, and its float32 copies of the parameters."""
    halves = getattr(optimizer, "float16_groups", [])
    copies = getattr(optimizer, "fp32_from_float16_groups", [])
    of_model = dict(zip(chain(*copies), chain(*halves), strict=True))
    groups = [
        [of_model.get(each, each) for each in group["params"]]
        for group in optimizer.optimizer.param_groups
    ]
    of_copies = {} if main is None else _by_parameter(order, halves, main)
    state, of_copies = moved(order, groups, inner, of_copies)
    return inner | {"state": state}, main and [[of_copies[p] for p in group] for group in halves]


def moved(
    order: Order,
    groups: list[list[Parameter]],
    saved: dict[str, Any],
    copies: dict[Parameter, Tensor] | None = None,
) -> tuple[dict, dict[Parameter, Tensor]]:
    """The `state` of a torch optimizer's state dict in today's order and cut, and `copies` too."""
    numbers, copies = [group["params"] for group in saved["param_groups"]], copies or {}
    sources = _by_parameter(order, groups, numbers)
    entries = {each: saved["state"][n] for each, n in sources.items() if n in saved["state"]}
    moves = order.split_as_stored()
    for vocabulary in order.vocabularies if order.may_be_version_1 else ():
        own = vocabulary.parameters.values()
        values = (v for each in own for v in (copies.get(each), *entries.get(each, {}).values()))
        if (first := next(filter(_has_rows, values), None)) is not None:
            moves |= vocabulary.shards_for_rows(len(first))

    def move(parameter: Parameter, value: Any) -> Any:
        return moves[parameter].gather(value) if parameter in moves and _has_rows(value) else value

    state = {key: value for key, value in saved["state"].items() if not isinstance(key, int)}
    for parameter, number in zip(chain(*groups), chain(*numbers), strict=True):
        if parameter in entries:
            state[number] = {name: move(parameter, v) for name, v in entries[parameter].items()}
    return state, {parameter: move(parameter, value) for parameter, value in copies.items()}


def _by_parameter(
    order: Order, groups: list[list[Parameter]], stored: list[list]
) -> dict[Parameter, Any]:
    """Gives each stored item of each group to its parameter."""
    sizes, stored_sizes = list(map(len, groups)), list(map(len, stored))
    if sizes != stored_sizes:
        raise misfit(f"groups of {stored_sizes} parameters, where this job's have {sizes}")
    return dict(zip(chain(*map(order.as_stored, groups)), chain(*stored), strict=True))


def _has_rows(value: Any) -> bool:
    return torch.is_tensor(value) and value.dim() > 0


def misfit(what: str) -> UnsupportedError:
    return UnsupportedError(
        f"The optimizer state is in a per-rank format, and has {what}. Resume with the settings "
        "that saved it, or load the weights alone (--no-load-optim)."
    )
