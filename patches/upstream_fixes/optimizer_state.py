"""Saving and loading the distributed optimizer."""

from __future__ import annotations

from itertools import accumulate
from typing import Any

import torch

from mindspeed_tp_patches.engine.registry import Original, bind, patch
from mindspeed_tp_patches.policy import choice

OPTIMIZER = "megatron.core.optimizer.distrib_optimizer:DistributedOptimizer"
TORCH_ADAM = (torch.optim.Adam, torch.optim.AdamW)


@patch(
    f"{OPTIMIZER}.sharded_state_dict",
    reason="Its default format needs even shards, or does not survive a change of TP size.",
)
def optimizer_format(original: Original, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    call = bind(original, optimizer, *args, **kwargs)
    if choice.describe_shards_in(*optimizer.model_chunks):
        default = {"distrib_optim_sharding_type": "fully_reshardable"}
        call.arguments["metadata"] = default | (call.arguments["metadata"] or {})
    return original(*call.args, **call.kwargs)


@patch(
    f"{OPTIMIZER}.sharded_param_state_fully_reshardable",
    before="0.20",
    reason="It looks for parameters at padded offsets in a copy without padding.",
)
def unpadded_offsets(original: Original, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    padded = [buffer.param_index_map for buffer in optimizer.buffers]
    try:
        for buffer in optimizer.buffers:
            paddings = (
                bucket.grad_data.numel() - bucket.numel_unpadded for bucket in buffer.buckets
            )
            shifts = list(accumulate(paddings, initial=0))
            buffer.param_index_map = {
                parameter: (start - shifts[bucket], stop - shifts[bucket], bucket)
                for parameter, (start, stop, bucket) in buffer.param_index_map.items()
            }
        return original(optimizer, *args, **kwargs)
    finally:
        for buffer, offsets in zip(optimizer.buffers, padded, strict=True):
            buffer.param_index_map = offsets


@patch(f"{OPTIMIZER}.state_dict", reason="Without Apex or TE it fails before the first step.")
def empty_state(original: Original, optimizer: Any) -> Any:
    adam = optimizer.optimizer
    if isinstance(adam, TORCH_ADAM) and not adam.state:
        for parameter in (each for group in adam.param_groups for each in group["params"]):
            moments = {name: torch.zeros_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
            adam.state[parameter] = {"step": torch.zeros((), device="cpu"), **moments}
    return original(optimizer)


@patch(
    f"{OPTIMIZER}.load_state_dict",
    reason="Without Apex or TE all parameters get one step counter, which each of them advances.",
)
def own_step_counters(original: Original, optimizer: Any, *args: Any, **kwargs: Any) -> None:
    original(optimizer, *args, **kwargs)
    for state in optimizer.optimizer.state.values():
        if torch.is_tensor(state.get("step")):
            state["step"] = state["step"].clone()


@patch(
    f"{OPTIMIZER}._set_main_param_and_optimizer_states",
    reason="Without Apex or TE it misses or resets the step counter, and fails in float32.",
)
def keep_step(original: Original, optimizer: Any, model_param: Any, tensors: dict) -> None:
    if isinstance(optimizer.optimizer, TORCH_ADAM):
        loaded = optimizer._get_main_param_and_optimizer_states(model_param)
        tensors = tensors | {name: loaded[name] for name in loaded.keys() & {"step"}}
    with torch.no_grad():  # float32 parameters are their own master copy
        original(optimizer, model_param, tensors)
