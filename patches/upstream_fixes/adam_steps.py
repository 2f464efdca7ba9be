"""Adam's count of steps, where the first pipeline stage has no experts.

The first rank saves that count for all ranks. Its optimizer for experts has no parameter, and so
has counted nothing. The experts would resume at step 0, or not at all.
"""

from __future__ import annotations

from megatron.core.optimizer.optimizer import ChainedOptimizer
from torch.optim import Optimizer

from mindspeed_tp_patches.engine import Call, patch


@patch(
    "megatron.core.optimizer.optimizer:ChainedOptimizer._synchronize_steps",
    reason="It passes over an optimizer that has no parameter on this rank.",
)
def share_steps(call: Call, chain: ChainedOptimizer) -> object:
    result = call()
    parts = (each for each in chain.chained_optimizers if not isinstance(each, ChainedOptimizer))
    adams = [each.optimizer for each in parts if each.optimizer is not None]
    counts = [count for each in adams if has_parameters(each) and (count := _steps_of(each))]
    idle = [group for each in adams if not has_parameters(each) for group in each.param_groups]
    if counts:
        for group in idle:
            group["step"] = counts[0]
    return result


def has_parameters(adam: Optimizer) -> bool:
    return any(group["params"] for group in adam.param_groups)


def _steps_of(adam: Optimizer) -> int:
    """torch's Adam counts for each parameter, and that of TE or Apex for each group."""
    groups = (group for group in adam.param_groups if group["params"])
    holders = (*adam.state.values(), *groups)
    return int(next((each["step"] for each in holders if "step" in each), 0))
