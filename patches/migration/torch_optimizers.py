"""Works out the order of a `torch.optim` state that has no mark, from its shapes."""

from __future__ import annotations

from typing import Any

import torch
from torch.nn import Parameter

from mindspeed_tp.errors import UnsupportedError
from mindspeed_tp.layout.record import ORDER_KEY
from mindspeed_tp_patches.migration.optimizers import StoredOrder

#: The states of torch's optimizers that have their parameter's shape.
_MOMENTS = {"exp_avg", "exp_avg_sq", "momentum_buffer", "square_avg", "sum"}
_HINT = (
    f"If the parameters are in the order in which they were saved, set {ORDER_KEY!r} to True in "
    "the state's param_groups."
)


def is_local_order(
    order: StoredOrder,
    groups: list[list[Parameter]],
    saved: dict[str, Any],
    names: set[bool | None],
) -> bool:
    """Tells the state's order from its shapes, or else from `names`: each `had_local_names`."""
    fits_te = _fits(order, groups, saved, is_local=False)
    if fits_te and names == {False}:
        return False
    local = [order.in_local_order(group) for group in groups]
    is_known = all(map(order.is_in_a_models_order, groups))
    fits_local = is_known and _fits(order, local, saved, is_local=True)
    if True in names and not (is_known and (fits_te or fits_local)):
        raise UnsupportedError(
            "The weights had the local spec's names, and this optimizer's state cannot be matched "
            "to the parameters of TE's spec. Give the optimizer the groups that it had, each in "
            f"the order of model.parameters(), or load the weights alone. {_HINT}"
        )
    if not (fits_te and fits_local):
        return fits_local
    pairs = (pair for both in zip(groups, local, strict=True) for pair in zip(*both, strict=True))
    if None in names and any(now is not then for now, then in pairs):
        raise UnsupportedError(
            "This optimizer's state fits the parameters both in the order of TE's spec and in "
            "that of the local spec, which version 0.1.0 had too. First load the model's "
            f"state_dict() that was saved with it. {_HINT} For the local spec's, set it to False."
        )
    return True in names


def _fits(
    order: StoredOrder, groups: list[list[Parameter]], saved: dict[str, Any], is_local: bool
) -> bool:
    """Returns whether each state has its parameter's shape, ignoring a vocabulary's row count."""
    resharded = {p for vocabulary in order.vocabularies for p in vocabulary.parameters.values()}
    for group, stored in zip(groups, saved["param_groups"], strict=True):
        for parameter, number in zip(group, stored["params"], strict=True):
            shape, first = list(parameter.shape), int(parameter in resharded)
            if is_local and (shards := order.local_parameters.get(parameter)):
                shape[0] = shards.stored.own_size
            for name, value in saved["state"].get(number, {}).items():
                is_moment = name in _MOMENTS and torch.is_tensor(value)
                if is_moment and list(value.shape[first:]) != shape[first:]:
                    return False
    return True
