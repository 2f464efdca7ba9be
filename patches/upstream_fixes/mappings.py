"""Fixes stock's all-reduces for tensors that are not contiguous, or that other code still uses."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from mindspeed_tp_patches.engine import Call, patch, versions
from mindspeed_tp_patches.upstream_fixes import permalink

MAPPINGS = "megatron.core.tensor_parallel.mappings"


@patch(
    f"{MAPPINGS}:_reduce",
    releases=versions.REDUCE_SUMS_A_COPY,
    reason="For a non-contiguous tensor, it all-reduces a copy and returns the original.",
    upstream=permalink("core/tensor_parallel/mappings.py", 31),
)
def reduce_contiguous(call: Call, input_: Tensor, group: ProcessGroup | None) -> Tensor:
    if group is None or group.size() == 1:
        return call()
    return call(input_=input_.contiguous())


@patch(
    f"{MAPPINGS}:_CopyToModelParallelRegion.backward",
    reason="It sums the gradient in place, though autograd may give the same tensor to others.",
    upstream=permalink("core/tensor_parallel/mappings.py", 214),
)
def reduce_a_copy(call: Call, ctx: Any, grad_output: Tensor) -> tuple[Tensor, None]:
    # In `copy_to_tensor_model_parallel_region(x) + y`, the gradient of `y` must not be summed.
    if ctx.group is None or ctx.group.size() == 1:
        return call()
    return call(grad_output=grad_output.clone(memory_format=torch.contiguous_format))
