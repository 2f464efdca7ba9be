"""Saving and loading the distributed optimizer."""

from __future__ import annotations

from itertools import accumulate

import torch
from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer

from mindspeed_tp_patches.engine import Call, patch, versions

OPTIMIZER = "megatron.core.optimizer.distrib_optimizer:DistributedOptimizer"
TORCH_ADAM = (torch.optim.Adam, torch.optim.AdamW)


@patch(
    f"{OPTIMIZER}.sharded_param_state_fully_reshardable",
    releases=versions.OPTIMIZER_READS_PADDED_OFFSETS,
    reason="It looks for parameters at padded offsets in a copy without padding.",
)
def unpadded_offsets(call: Call, optimizer: DistributedOptimizer) -> object:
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
        return call()
    finally:
        for buffer, offsets in zip(optimizer.buffers, padded, strict=True):
            buffer.param_index_map = offsets


@patch(f"{OPTIMIZER}.state_dict", reason="Without Apex or TE it fails before the first step.")
def empty_state(call: Call, optimizer: DistributedOptimizer) -> object:
    adam = optimizer.optimizer
    if isinstance(adam, TORCH_ADAM) and not adam.state:
        for parameter in (each for group in adam.param_groups for each in group["params"]):
            moments = {name: torch.zeros_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
            adam.state[parameter] = {"step": torch.zeros((), device="cpu"), **moments}
    return call()


@patch(
    f"{OPTIMIZER}.load_state_dict",
    reason="Without Apex or TE all parameters get one step counter, which each of them advances.",
)
def own_step_counters(call: Call, optimizer: DistributedOptimizer) -> None:
    call()
    for state in optimizer.optimizer.state.values():
        if torch.is_tensor(state.get("step")):
            state["step"] = state["step"].clone()


@patch(
    f"{OPTIMIZER}._set_main_param_and_optimizer_states",
    reason="Without Apex or TE it misses or resets the step counter, and fails in float32.",
)
def keep_step(
    call: Call, optimizer: DistributedOptimizer, model_param: torch.Tensor, tensors: dict
) -> None:
    if isinstance(optimizer.optimizer, TORCH_ADAM):
        loaded = optimizer._get_main_param_and_optimizer_states(model_param)
        tensors = tensors | {name: loaded[name] for name in loaded.keys() & {"step"}}
    with torch.no_grad():  # float32 parameters are their own master copy
        call(tensors=tensors)
