"""Marks and checks the state of an optimizer that a program has built straight from `torch.optim`.

torch gives the n-th stored state to the n-th parameter, and compares neither names nor shapes.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.optim import Optimizer

from mindspeed_tp.layers.state import layers, modules_among
from mindspeed_tp.layout.planner import LAYOUT_VERSION
from mindspeed_tp.layout.record import ORDER_KEY, VERSION_KEY
from mindspeed_tp_patches.engine import Call, patch
from mindspeed_tp_patches.formats.optimizers import SAVED_ORDER_KEY, OptimizerState, optimizer_state
from mindspeed_tp_patches.policy.model_state import existing_state

# It is named through Megatron's module, so that it is patched and restored with Megatron.
OPTIMIZER = "megatron.core.optimizer.optimizer:torch.optim.Optimizer"


def _state_of(optimizer: Optimizer) -> OptimizerState | None:
    """Finds the optimizer's models. Returns None if it has none, or if Megatron wraps it."""
    if optimizer_state(optimizer):
        return None
    parameters = {each for group in optimizer.param_groups for each in group["params"]}
    models = filter(existing_state, modules_among(layers))
    chunks = [each for each in models if not parameters.isdisjoint(each.parameters())]
    return OptimizerState(chunks, parameters) if chunks else None


@patch(f"{OPTIMIZER}.state_dict", reason="It does not say in which order the parameters were.")
def save(call: Call, optimizer: Optimizer) -> dict[str, Any]:
    saved, state = call(), _state_of(optimizer)
    if state is None:
        return saved
    # With TE's own layers on equal shards, the state stays just as stock has it.
    marks_order = any(w.was_local_in_first_release or not w.from_te for w in state.loaded_weights)
    has_uneven_vocabulary = state.has_uneven_vocabulary
    for group in saved["param_groups"]:
        if marks_order:
            group[ORDER_KEY] = True
        if has_uneven_vocabulary:
            group[VERSION_KEY] = LAYOUT_VERSION
    return saved


@patch(f"{OPTIMIZER}.load_state_dict", reason="Its state may be in an older order or split.")
def load(call: Call, optimizer: Optimizer, state_dict: dict[str, Any]) -> None:
    state = _state_of(optimizer)
    groups, saved = [each["params"] for each in optimizer.param_groups], state_dict["param_groups"]
    is_by_name = SAVED_ORDER_KEY in state_dict or any(
        isinstance(key, str) for each in saved for key in each["params"]
    )
    if not state or is_by_name or list(map(len, groups)) != [len(each["params"]) for each in saved]:
        return call()
    state.require_te_shape_for(saved)
    is_local_order = _is_local_order(state, groups, state_dict)
    if order := state.order_of(saved, is_local_order):
        # In place, since TE's Adam reads the dict again after this call.
        state_dict["state"], _ = order.moved(groups, state_dict)
        for group in saved if is_local_order else ():
            group[ORDER_KEY] = True
    return call()


def _is_local_order(state: OptimizerState, groups: list[list], saved: dict[str, Any]) -> bool:
    if not state.loaded_weights:
        return False
    if marks := [each[ORDER_KEY] for each in saved["param_groups"] if ORDER_KEY in each]:
        return not marks[0]
    had_local_names = {each.had_local_names for each in state.loaded_weights}
    fits = all(
        value.shape in ((), parameter.shape)
        for group, stored in zip(groups, saved["param_groups"], strict=True)
        for parameter, number in zip(group, stored["params"], strict=True)
        for value in filter(torch.is_tensor, saved["state"].get(number, {}).values())
    )
    if fits and had_local_names == {False}:
        return False
    from mindspeed_tp_patches.migration import optimizers, torch_optimizers

    order = optimizers.StoredOrder.of(state.chunks, state.parameters, False, True)
    return torch_optimizers.is_local_order(order, groups, saved, had_local_names)
