"""What Megatron needs on Ascend, beyond the redirection of torch."""

from __future__ import annotations

import torch
from torch import Tensor

from mindspeed_tp.backends import kernels
from mindspeed_tp_patches.engine import Call, patch


@patch(
    "megatron.core.tensor_parallel.random:_set_cuda_rng_state",
    device="npu",
    reason="It waits for CUDA to start, and so never sets the state.",
)
def set_rng_state(call: Call, new_state: Tensor, device: int, graph_safe: bool) -> None:
    if graph_safe:
        raise NotImplementedError("CUDA graphs do not run on Ascend. Turn them off.")
    torch.cuda.set_rng_state(new_state, torch.cuda.current_device() if device == -1 else device)


@patch(
    "megatron.core.fusions.fused_bias_swiglu:bias_swiglu_impl",
    device="npu",
    reason="Ascend has a kernel for it.",
)
def swiglu(call: Call, input: Tensor, bias: Tensor | None) -> Tensor:
    if any(call.argument(name) for name in call.target.names[2:]):  # clamping, FP8 or offloading
        return call()
    return kernels.swiglu(input if bias is None else input + bias)


@patch(
    "megatron.training.dist_signal_handler:get_device",
    device="npu",
    reason="It knows only NCCL and gloo.",
)
def signal_device(call: Call, local_rank: int | None) -> torch.device:
    if torch.distributed.get_backend() != "hccl":
        return call()
    return torch.device("npu" if local_rank is None else f"npu:{local_rank}")
