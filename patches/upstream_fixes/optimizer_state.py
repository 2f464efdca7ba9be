"""Fixes for saving and loading optimizer state."""

from __future__ import annotations

from contextlib import ExitStack
from itertools import accumulate

import torch
from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer
from megatron.core.optimizer.optimizer import ChainedOptimizer, MegatronOptimizer

from mindspeed_tp_patches.engine import Call, patch, temporary, versions
from mindspeed_tp_patches.formats import chains, optimizers, resharding
from mindspeed_tp_patches.upstream_fixes import permalink
from mindspeed_tp_patches.upstream_fixes.adam_steps import has_parameters

OPTIMIZER = "megatron.core.optimizer.distrib_optimizer:DistributedOptimizer"
PLAIN = "megatron.core.optimizer.optimizer"
OPTIMIZER_FILE = "core/optimizer/distrib_optimizer.py"
PLAIN_FILE = "core/optimizer/optimizer.py"
OTHER_ADAM = "It cannot load the state of another library's Adam, or in an older parameter order."
TORCH_ADAM = (torch.optim.Adam, torch.optim.AdamW)


@patch(
    f"{OPTIMIZER}.sharded_param_state_fully_reshardable",
    releases=versions.OPTIMIZER_READS_PADDED_OFFSETS,
    reason="It looks for parameters at padded offsets in a copy without padding.",
    upstream=permalink(OPTIMIZER_FILE, 1501),
)
def unpadded_offsets(call: Call, optimizer: DistributedOptimizer) -> object:
    with ExitStack() as stack:
        for buffer in optimizer.buffers:
            paddings = (each.grad_data.numel() - each.numel_unpadded for each in buffer.buckets)
            shifts = list(accumulate(paddings, initial=0))
            unpadded = {
                parameter: (start - shifts[bucket], stop - shifts[bucket], bucket)
                for parameter, (start, stop, bucket) in buffer.param_index_map.items()
            }
            stack.enter_context(temporary.attributes(buffer, param_index_map=unpadded))
        return call()


@patch(
    f"{OPTIMIZER}.state_dict",
    reason="Without Apex or TE it fails before the first step, or if it has no parameters.",
    upstream=permalink(OPTIMIZER_FILE, 642),
)
def empty_state(call: Call, optimizer: DistributedOptimizer) -> object:
    adam = optimizer.optimizer
    if isinstance(adam, TORCH_ADAM) and not has_parameters(adam):
        # Stock reads the count from any parameter's state.
        steps = float(adam.param_groups[0].get("step", 0))
        state: dict = adam.state
        state["no parameter"] = {"step": torch.tensor(steps, device="cpu")}
        try:
            return call()
        finally:
            state.clear()
    if isinstance(adam, TORCH_ADAM) and not adam.state:
        for parameter in (each for group in adam.param_groups for each in group["params"]):
            moments = {name: torch.zeros_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
            adam.state[parameter] = {"step": torch.zeros((), device="cpu"), **moments}
    return call()


@patch(
    f"{OPTIMIZER}.load_state_dict",
    reason="Without Apex or TE all parameters get one step counter, which each of them advances. "
    + OTHER_ADAM,
    upstream=permalink(OPTIMIZER_FILE, 825),
)
def load_distributed(call: Call, optimizer: DistributedOptimizer, state_dict: dict) -> None:
    state_dict = state_dict.get(resharding.STATE_KEY, state_dict)
    if "optimizer" not in state_dict:  # FSDP's state has no such key.
        return call()
    saved = _for_own_adam(optimizer.optimizer, state_dict["optimizer"])
    state = state_dict | {"optimizer": saved}
    if optimizers.read_order(optimizer, saved["param_groups"], state) and "param_state" in state:
        state["param_state_sharding_type"] = "dp_zero_gather_scatter"  # It was read whole.
    call(state_dict=state)
    optimizers.mark(optimizer)
    for entries in optimizer.optimizer.state.values():
        if torch.is_tensor(entries.get("step")):
            entries["step"] = entries["step"].clone()
    return None


@patch(
    f"{PLAIN}:Float16OptimizerWithFloat16Params.load_state_dict",
    reason=OTHER_ADAM,
    upstream=permalink(PLAIN_FILE, 863),
)
@patch(
    f"{PLAIN}:FP32Optimizer.load_state_dict",
    reason=OTHER_ADAM,
    upstream=permalink(PLAIN_FILE, 1010),
)
def load_plain(call: Call, optimizer: MegatronOptimizer, state_dict: dict) -> None:
    saved, main = state_dict.get("optimizer", state_dict), state_dict.get(chains.MAIN)
    if "param_groups" not in saved or optimizer.optimizer is None:
        return call()
    saved = _for_own_adam(optimizer.optimizer, saved)
    if order := optimizers.read_order(optimizer, saved["param_groups"], saved):
        saved, main = order.reordered(optimizer, saved, main)
    if "optimizer" in state_dict:
        saved = state_dict | {"optimizer": saved} | ({} if main is None else {chains.MAIN: main})
    call(state_dict=saved)
    return optimizers.mark(optimizer)


@patch(
    f"{PLAIN}:ChainedOptimizer.load_state_dict",
    reason="It fails with a bare KeyError if the saved number of optimizers differs.",
    upstream=permalink(PLAIN_FILE, 1219),
)
def load_chain(call: Call, chain: ChainedOptimizer, state_dict: dict | list | None) -> None:
    parts = chain.chained_optimizers
    if state_dict and parts and not isinstance(parts[0], ChainedOptimizer):
        state_dict = chains.for_own_parts(parts, state_dict)
    call(state_dict=state_dict)


def _for_own_adam(adam: torch.optim.Optimizer, saved: dict) -> dict:
    """Converts step counts for `adam`: torch keeps one per parameter, TE and Apex one per group."""
    groups = [dict(group) for group in saved["param_groups"]]
    saved, is_fused = saved | {"param_groups": groups}, "bias_correction" in adam.defaults
    was_fused = any("bias_correction" in group for group in groups)
    state = dict(saved.get("state", {}))
    # A first rank without parameters has also saved its count in the groups.
    lacks_counts = "common_step" not in state and any("step" not in e for e in state.values())
    is_ready = is_fused == was_fused and (is_fused or not lacks_counts)
    if is_ready or not (is_fused or isinstance(adam, TORCH_ADAM)):
        return saved
    steps = [state.pop("common_step", None), *(each.get("step") for each in state.values())]
    steps += (group.get("step") for group in groups)
    step = int(next((each for each in steps if each is not None), 0))
    for group in groups:
        group.pop("bias_correction", None)
        group.update(adam.defaults | group, step=step)
    for number, entries in state.items():
        state[number] = {name: value for name, value in entries.items() if name != "step"}
        if not is_fused:
            state[number]["step"] = torch.tensor(float(step), device="cpu")
    return saved | {"state": state} if "state" in saved else saved


@patch(
    f"{OPTIMIZER}._set_main_param_and_optimizer_states",
    reason="Without Apex or TE it misses or resets the step counter, and fails in float32.",
    upstream=permalink(OPTIMIZER_FILE, 940),
)
def keep_step(
    call: Call, optimizer: DistributedOptimizer, model_param: torch.Tensor, tensors: dict
) -> None:
    if isinstance(optimizer.optimizer, TORCH_ADAM):
        loaded = optimizer._get_main_param_and_optimizer_states(model_param)
        tensors = tensors | {name: loaded[name] for name in loaded.keys() & {"step"}}
    with torch.no_grad():  # float32 parameters are their own master copy
        call(tensors=tensors)
