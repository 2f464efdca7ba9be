"""Optimizers that a program has built straight from `torch.optim`.

torch gives the n-th stored state to the n-th parameter, and compares neither names nor shapes.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.nn import Parameter
from torch.optim import Optimizer

from mindspeed_tp.errors import UnsupportedError
from mindspeed_tp_patches.engine import Call, patch
from mindspeed_tp_patches.migration import optimizers, weights
from mindspeed_tp_patches.migration.optimizers import MARK, VERDICT, Order

# Megatron's module leads to it, so that it is patched and restored with Megatron's own classes.
OPTIMIZER = "megatron.core.optimizer.optimizer:torch.optim.Optimizer"
#: The states of torch's optimizers that have their parameter's shape.
_MOMENTS = {"exp_avg", "exp_avg_sq", "momentum_buffer", "square_avg", "sum"}
_SAY_SO = (
    f"If the parameters are in the order in which they were saved, set {MARK!r} to True in the "
    "state's param_groups."
)


def _order_of(optimizer: Optimizer) -> Order | None:
    """None for the optimizer inside one of Megatron's, and for one of another kind of model."""
    if optimizers.order_of(optimizer):
        return None
    parameters = {each for group in optimizer.param_groups for each in group["params"]}
    models = [each for each in weights.models if not parameters.isdisjoint(each.parameters())]
    return Order.of(models, parameters) if models else None


@patch(f"{OPTIMIZER}.state_dict", reason="It does not say in which order the parameters were.")
def save(call: Call, optimizer: Optimizer) -> dict[str, Any]:
    state, order = call(), _order_of(optimizer)
    # With TE's own layers on equal shards, the state stays just as stock has it.
    if order and any(each.had_former_names or not each.loaded_from_te for each in order.histories):
        for group in state["param_groups"]:
            group[MARK] = True
    return state


@patch(f"{OPTIMIZER}.load_state_dict", reason="Its state may be in the former order or cut.")
def load(call: Call, optimizer: Optimizer, state_dict: dict[str, Any]) -> None:
    order = _order_of(optimizer)
    groups, saved = [each["params"] for each in optimizer.param_groups], state_dict["param_groups"]
    is_by_name = VERDICT in state_dict or any(
        isinstance(key, str) for each in saved for key in each["params"]
    )
    if not order or is_by_name or list(map(len, groups)) != [len(each["params"]) for each in saved]:
        return call()
    optimizers.require_tes_shape_for(saved, order)
    order.is_former = bool(order.histories) and _is_former(order, groups, state_dict)
    order.may_be_version_1 = bool(order.vocabularies)
    if order.differs:
        # In place, since TE's Adam reads the dict again after this call.
        state_dict["state"], _ = optimizers.moved(order, groups, state_dict)
        for group in saved if order.is_former else ():
            group[MARK] = True
    return call()


def _is_former(order: Order, groups: list[list[Parameter]], saved: dict[str, Any]) -> bool:
    """The mark tells; or else the states' shapes; or else the names of the loaded weights."""
    marks = [each[MARK] for each in saved["param_groups"] if MARK in each]
    if marks:
        return not marks[0]
    names = {each.loaded_former_names for each in order.histories}
    fits_today = _fits(order, groups, saved, is_former=False)
    if fits_today and names == {False}:
        return False
    former = [order.formerly(group) for group in groups]
    is_known = all(map(order.is_in_a_models_order, groups))
    fits_former = is_known and _fits(order, former, saved, is_former=True)
    if True in names and not (is_known and (fits_today or fits_former)):
        raise UnsupportedError(
            "The weights had the local spec's names, and this optimizer's state cannot be matched "
            "to the parameters of TE's spec. Give the optimizer the groups that it had, each in "
            f"the order of model.parameters(), or load the weights alone. {_SAY_SO}"
        )
    if not (fits_today and fits_former):
        return fits_former
    pairs = (pair for both in zip(groups, former, strict=True) for pair in zip(*both, strict=True))
    if None in names and any(now is not then for now, then in pairs):
        raise UnsupportedError(
            "This optimizer's state fits the parameters both in the order of TE's spec and in "
            "that of the local spec, which version 0.1.0 had too. First load the model's "
            f"state_dict() that was saved with it. {_SAY_SO} For the local spec's, set it to False."
        )
    return True in names


def _fits(
    order: Order, groups: list[list[Parameter]], saved: dict[str, Any], is_former: bool
) -> bool:
    """Whether the n-th state has the shape of the n-th parameter. A vocabulary's rows may vary."""
    recut = {each for vocabulary in order.vocabularies for each in vocabulary.parameters.values()}
    for group, stored in zip(groups, saved["param_groups"], strict=True):
        for parameter, number in zip(group, stored["params"], strict=True):
            shape, first = list(parameter.shape), int(parameter in recut)
            if is_former and (shards := order.former_parameters.get(parameter)):
                shape[0] = shards.own_rows
            for name, value in saved["state"].get(number, {}).items():
                is_moment = name in _MOMENTS and torch.is_tensor(value)
                if is_moment and list(value.shape[first:]) != shape[first:]:
                    return False
    return True
