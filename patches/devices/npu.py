"""What Megatron needs on Ascend, beyond the redirection of torch."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from mindspeed_tp.backends import kernels
from mindspeed_tp.errors import UnsupportedError
from mindspeed_tp_patches.engine.registry import Original, bind, patch


@patch(
    "megatron.core.tensor_parallel.random:_set_cuda_rng_state",
    device="npu",
    reason="It waits for CUDA to start, and so never sets the state.",
)
def set_rng_state(original: Original, *args: Any, **kwargs: Any) -> None:
    arguments = bind(original, *args, **kwargs).arguments
    device = torch.cuda.current_device() if arguments["device"] == -1 else arguments["device"]
    if arguments["graph_safe"]:
        raise NotImplementedError("CUDA graphs do not run on Ascend. Turn them off.")
    torch.cuda.set_rng_state(arguments["new_state"], device)


@patch(
    "megatron.core.fusions.fused_bias_swiglu:bias_swiglu_impl",
    device="npu",
    reason="Ascend has a kernel for it.",
)
def swiglu(
    original: Original, input: Tensor, bias: Tensor | None, *args: Any, **kwargs: Any
) -> Any:
    if any(args) or any(kwargs.values()):  # clamping, FP8 or offloading
        return original(input, bias, *args, **kwargs)
    return kernels.swiglu(input if bias is None else input + bias)


@patch(
    "megatron.training.dist_signal_handler:get_device",
    device="npu",
    reason="It knows only NCCL and gloo.",
)
def signal_device(original: Original, local_rank: int | None = None) -> torch.device:
    if torch.distributed.get_backend() != "hccl":
        return original(local_rank)
    return torch.device("npu" if local_rank is None else f"npu:{local_rank}")


@patch(
    "megatron.training.arguments:validate_args",
    device="npu",
    reason="Refuses the flags that need NVIDIA's tools.",
)
def refuse_nvidia_tools(original: Original, args: Any, *more: Any, **kwargs: Any) -> Any:
    if args.log_straggler or (args.profile and not args.use_pytorch_profiler):
        raise UnsupportedError(
            "--log-straggler, and --profile without --use-pytorch-profiler, need NVIDIA's tools "
            "and do not run on Ascend. Leave them out."
        )
    return original(args, *more, **kwargs)
