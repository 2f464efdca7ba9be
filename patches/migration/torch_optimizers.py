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
_SAY_SO = (
    f"If the parameters are in the order in which they were saved, set {ORDER_KEY!r} to True in "
    "the state's param_groups."
)


def is_local_order(
    order: StoredOrder,
    groups: list[list[Parameter]],
    saved: dict[str, Any],
    names: set[bool | None],
) -> bool:
    """Goes by the states' shapes, or else by `names`: each model's `had_local_names`."""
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
    order: StoredOrder, groups: list[list[Parameter]], saved: dict[str, Any], is_former: bool
) -> bool:
    """Whether the n-th state has the shape of the n-th parameter. A vocabulary's rows may vary."""
    recut = {each for vocabulary in order.vocabularies for each in vocabulary.parameters.values()}
    for group, stored in zip(groups, saved["param_groups"], strict=True):
        for parameter, number in zip(group, stored["params"], strict=True):
            shape, first = list(parameter.shape), int(parameter in recut)
            if is_former and (shards := order.former_parameters.get(parameter)):
                shape[0] = shards.stored.own_size
            for name, value in saved["state"].get(number, {}).items():
                is_moment = name in _MOMENTS and torch.is_tensor(value)
                if is_moment and list(value.shape[first:]) != shape[first:]:
                    return False
    return True
