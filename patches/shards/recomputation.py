"""Makes activation recomputation run in the forward context of its own microbatch."""

from __future__ import annotations

from collections.abc import Callable

from torch.nn import Parameter

from mindspeed_tp.collectives.forward_context import bind_to_this_context
from mindspeed_tp_patches.engine import Call, patch

RANDOM = "megatron.core.tensor_parallel.random"
REASON = "The recomputed part must see its own microbatch's length."
AND_PARAMETERS = "It loses the microbatch's length, and fails if the part returns a parameter."


def recomputable(function: Callable[..., object]) -> Callable[..., object]:
    def run(*inputs: object, **options: object) -> object:
        outputs = function(*inputs, **options)
        if type(outputs) is not tuple:
            return outputs
        # Autograd would otherwise give the parameter itself the checkpoint as its `grad_fn`.
        return tuple(each.clone() if isinstance(each, Parameter) else each for each in outputs)

    return bind_to_this_context(run)


@patch(
    "megatron.core.activation_policy.recompute.checkpointing:checkpoint",
    f"{RANDOM}:checkpoint",
    reason=AND_PARAMETERS,
)
def checkpoint(call: Call, function: Callable[..., object]) -> object:
    return call(function=recomputable(function))


@patch(f"{RANDOM}:CheckpointWithoutOutput.checkpoint", reason=REASON)
def checkpoint_without_output(call: Call, _: object, run_function: Callable[..., object]) -> object:
    return call(run_function=bind_to_this_context(run_function))
