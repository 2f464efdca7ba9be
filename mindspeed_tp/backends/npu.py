"""Runs CUDA scripts on Ascend. This has never run on an NPU."""

import importlib


def redirect_cuda() -> None:
    """Points `torch.cuda`, `.cuda()` and NCCL groups at the NPU. torch_npu cannot undo this."""
    importlib.import_module("torch_npu.contrib.transfer_to_npu")
