"""Activation recomputation, which runs long after the forward pass that it belongs to."""

from __future__ import annotations

from typing import Any

from torch.nn import Parameter

from mindspeed_tp.collectives.scope import bind_to_this_pass
from mindspeed_tp_patches.engine.registry import Original, patch

RANDOM = "megatron.core.tensor_parallel.random"
REASON = "The recomputed part must see its own microbatch's length."


@patch(
    "megatron.core.activation_policy.recompute.checkpointing:checkpoint",
    f"{RANDOM}:checkpoint",
    reason=f"{REASON} And it loops forever if that part returns a parameter, as an MLP does.",
)
def checkpoint(original: Original, function: Any, *args: Any, **kwargs: Any) -> Any:
    def run(*inputs: Any) -> Any:
        outputs = function(*inputs)
        if type(outputs) is not tuple:
            return outputs
        # Autograd would make the checkpoint the origin of the parameter itself.
        return tuple(each.clone() if isinstance(each, Parameter) else each for each in outputs)

    return original(bind_to_this_pass(run), *args, **kwargs)


@patch(f"{RANDOM}:CheckpointWithoutOutput.checkpoint", reason=REASON)
def checkpoint_without_output(
    original: Original, self: Any, run_function: Any, *args: Any, **kwargs: Any
) -> Any:
    return original(self, bind_to_this_pass(run_function), *args, **kwargs)
