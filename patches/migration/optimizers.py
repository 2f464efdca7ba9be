"""Per-rank optimizer state goes by the parameters' order, which TE's shape has changed.

State in today's order has a mark in its parameter groups, or else comes from stock with TE.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, TypeVar

import torch
from megatron.core.dist_checkpointing.mapping import LocalNonpersistentObject
from megatron.core.optimizer.optimizer import MegatronOptimizer
from torch import Tensor
from torch.nn import Module, Parameter

from mindspeed_tp.errors import UnsupportedError
from mindspeed_tp_patches.engine import Call, patch
from mindspeed_tp_patches.migration import names
from mindspeed_tp_patches.migration.names import Shards
from mindspeed_tp_patches.migration.weights import History

T = TypeVar("T")

MARK = "mindspeed_tp_in_tes_order"
#: In a state that was read from a distributed checkpoint: whether it is in the former order.
VERDICT = "mindspeed_tp_is_former"


@dataclass
class Order:
    """Kept on an optimizer of a model in TE's shape, as `tp_order`."""

    chunks: list[Module]
    histories: list[History]
    #: For the state that was loaded last. A distributed optimizer's buffers may follow later.
    is_former: bool = False
    #: While state with another cut of the vocabulary is loaded: the parameters that have that cut.
    moves: dict[Parameter, Shards] = field(default_factory=dict)

    @property
    def differs(self) -> bool:
        return self.is_former or bool(self.moves)

    @property
    def had_former_names(self) -> bool:
        return any(history.had_former_names for history in self.histories)

    def former_parameters(self) -> dict[Parameter, Shards | None]:
        found: dict[Parameter, Shards | None] = {}
        for chunk in self.chunks:
            in_order = dict.fromkeys(chunk.parameters())
            found |= names.former_parameters(chunk) if self.is_former else in_order
        return found | self.moves


def order_of(optimizer: object) -> Order | None:
    return vars(optimizer).get("tp_order")


@patch(
    "megatron.core.optimizer:_get_megatron_optimizer_based_on_param_groups",
    reason="Its state does not say in which order the parameters were.",
)
def build_optimizer(call: Call, model_chunks: list[Module]) -> MegatronOptimizer:
    optimizer = call()
    parts = (vars(part) for chunk in model_chunks for part in chunk.modules())
    histories = [part["tp_history"] for part in parts if "tp_history" in part]
    if histories and isinstance(optimizer, MegatronOptimizer) and optimizer.optimizer is not None:
        optimizer.tp_order = Order(list(model_chunks), histories)
        mark(optimizer)
    return optimizer


def mark(optimizer: MegatronOptimizer) -> None:
    """Also after each load, which replaces the groups."""
    for group in optimizer.optimizer.param_groups if order_of(optimizer) else ():
        group[MARK] = True


@patch(
    "megatron.core.dist_checkpointing.optimizer:optim_state_to_sharding_state",
    reason="State that is stored by name needs no new order.",
)
def by_name(call: Call, optim_state_dict: dict) -> None:
    call()
    optim_state_dict[VERDICT] = LocalNonpersistentObject(False)


def note_order(optimizer: MegatronOptimizer, groups: list[dict], verdict: object) -> Order | None:
    """Before a load. Returns the optimizer's `Order` if the state is in another order or cut."""
    order, is_marked = order_of(optimizer), any(MARK in group for group in groups)
    if order is None or not order.histories:
        if is_marked and verdict is not False:
            raise UnsupportedError(
                "This optimizer state is per rank, and in the order of TE's spec, but the model "
                "has another spec. Resume with TE's, and save as torch_dist with a "
                "fully_reshardable optimizer; or load the weights alone."
            )
        for group in groups:
            group.pop(MARK, None)
    elif isinstance(verdict, bool):
        order.is_former = verdict
    else:
        order.is_former = not is_marked and not all(h.loaded_from_te for h in order.histories)
    return order if order and order.differs else None


def reordered(optimizer: Any, order: Order, inner: dict, main: list | None) -> tuple[dict, Any]:
    """The state of the torch optimizer inside, and its float32 copies of the parameters."""
    former, halves = order.former_parameters(), getattr(optimizer, "float16_groups", [])
    copies = getattr(optimizer, "fp32_from_float16_groups", [])
    of_model = dict(zip(chain(*copies), chain(*halves), strict=True))
    state = {key: value for key, value in inner["state"].items() if not isinstance(key, int)}
    for group, saved in zip(optimizer.optimizer.param_groups, inner["param_groups"], strict=True):
        parameters = [of_model.get(each, each) for each in group["params"]]
        sources = _in_todays_order(saved["params"], parameters, former)
        for number, source, parameter in zip(saved["params"], sources, parameters, strict=True):
            if source in inner["state"]:
                entries = inner["state"][source].items()
                state[number] = {name: _whole(each, former[parameter]) for name, each in entries}
    if main is not None:
        main = [
            [
                _whole(each, former[parameter])
                for each, parameter in zip(
                    _in_todays_order(saved, group, former), group, strict=True
                )
            ]
            for saved, group in zip(main, halves, strict=True)
        ]
    return inner | {"state": state}, main


def _in_todays_order(
    saved: Sequence[T], parameters: list[Parameter], former: dict[Parameter, Shards | None]
) -> list[T]:
    if len(saved) != len(parameters):
        raise misfit(f"a group of {len(saved)} parameters, where this one has {len(parameters)}")
    members = set(parameters)
    found = dict(zip((each for each in former if each in members), saved, strict=True))
    return [found[parameter] for parameter in parameters]


def _whole(value: Any, shards: Shards | None) -> Tensor:
    return shards.gather(value) if shards and torch.is_tensor(value) and value.dim() else value


def misfit(what: str) -> UnsupportedError:
    return UnsupportedError(
        f"The optimizer state is per rank, from the local spec or from mindspeed-tp 0.1.0, and has "
        f"{what}. Resume with the settings that saved it, or load the weights alone."
    )
