"""Activation recomputation, which runs long after the forward pass that it belongs to."""

from __future__ import annotations

from typing import Any

from mindspeed_tp.scope import bind_to_this_pass

from .registry import Original, patch

RANDOM = "megatron.core.tensor_parallel.random"
REASON = "The recomputed part must see its own microbatch's length."


@patch(
    "megatron.core.activation_policy.recompute.checkpointing:checkpoint",
    f"{RANDOM}:checkpoint",
    reason=REASON,
)
def checkpoint(original: Original, function: Any, *args: Any, **kwargs: Any) -> Any:
    return original(bind_to_this_pass(function), *args, **kwargs)


@patch(f"{RANDOM}:CheckpointWithoutOutput.checkpoint", reason=REASON)
def checkpoint_without_output(
    original: Original, self: Any, run_function: Any, *args: Any, **kwargs: Any
) -> Any:
    return original(self, bind_to_this_pass(run_function), *args, **kwargs)
