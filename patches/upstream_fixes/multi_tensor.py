"""Keeps empty tensors away from TE's and Apex's multi-tensor kernels, such as fused Adam."""

from __future__ import annotations

import inspect

from megatron.core.optimizer import optimizer
from torch import Tensor

from mindspeed_tp_patches.engine import Call, patch


def _has_launcher() -> bool:
    """Returns whether TE or Apex launches the kernels. Otherwise Megatron uses a plain function."""
    return not inspect.isfunction(optimizer.multi_tensor_applier)


@patch(
    "megatron.core.optimizer.optimizer:multi_tensor_applier.__class__.__call__",
    only_if=_has_launcher,
    reason="Its kernels skip or corrupt other tensors when one tensor is empty.",
    upstream="https://github.com/NVIDIA/TransformerEngine/issues/3207",
)
def without_empty_tensors(call: Call, launcher: object, tensor_lists: list[list[Tensor]]) -> object:
    kept = [number for number, tensor in enumerate(tensor_lists[0]) if tensor.numel()]
    if len(kept) in (0, len(tensor_lists[0])):
        return call()
    return call(tensor_lists=[[tensors[number] for number in kept] for tensors in tensor_lists])
