"""Saves the right Adam step count when the first pipeline stage has no experts.

The first rank saves the count for all ranks. Its expert optimizer has no parameters and has
counted no steps, so the experts would resume at step 0, or fail to load.
"""

from __future__ import annotations

from megatron.core.optimizer.optimizer import ChainedOptimizer
from torch.optim import Optimizer

from mindspeed_tp_patches.engine import Call, patch
from mindspeed_tp_patches.upstream_fixes import permalink


@patch(
    "megatron.core.optimizer.optimizer:ChainedOptimizer._synchronize_steps",
    reason="It skips an optimizer that has no parameters on this rank.",
    upstream=permalink("core/optimizer/optimizer.py", 1409),
)
def synchronize_steps(call: Call, chain: ChainedOptimizer) -> object:
    result = call()
    parts = (each for each in chain.chained_optimizers if not isinstance(each, ChainedOptimizer))
    adams = [each.optimizer for each in parts if each.optimizer is not None]
    counts = [count for each in adams if has_parameters(each) and (count := _step_count(each))]
    idle = [group for each in adams if not has_parameters(each) for group in each.param_groups]
    if counts:
        for group in idle:
            group["step"] = counts[0]
    return result


def has_parameters(adam: Optimizer) -> bool:
    return any(group["params"] for group in adam.param_groups)


def _step_count(adam: Optimizer) -> int:
    """Returns the step count, which torch keeps per parameter, and TE and Apex per group."""
    groups = (group for group in adam.param_groups if group["params"])
    holders = (*adam.state.values(), *groups)
    return int(next((each["step"] for each in holders if "step" in each), 0))
