"""Finds out which fused kernels are available in this process."""

from __future__ import annotations

import ctypes
import importlib
from contextlib import suppress
from functools import cache
from types import ModuleType

import torch
from torch import Tensor

from mindspeed_tp import environment

_NPU_TYPES = (torch.float16, torch.bfloat16, torch.float32)


def chosen(device: str) -> dict[str, str]:
    """Maps each operation in `environment.KERNELS` to its fused kernel on `device`, if any."""
    fused: dict[str, str | None] = {}
    if device == "npu":
        fused = {
            "packed-attention": "npu_fusion_attention" if _npu_is_recent() else None,
            "rmsnorm": "npu_rms_norm",
            "swiglu": "npu_swiglu",
            "rope": "npu_rotary_mul" if _npu_is_recent() else None,
            "experts": "npu_grouped_matmul" if _npu_is_recent() else None,
            "weight-gradients": "npu_grouped_matmul_add_" if _cann_accumulates_gemms() else None,
            "adamw": "_fused_adamw_" if _npu_is_recent() else None,
            "gradient-norm": "_foreach_norm",
        }
    elif device == "cuda":
        fused = {
            "packed-attention": "_flash_attention_forward" if _has_flash_attention() else None,
            "experts": "grouped_mm" if torch.__version__ >= "2.9" else None,
            "weight-gradients": "Apex's wgrad_gemm_accum_fp32" if apex() else None,
            "gradient-norm": "_foreach_norm",
        }
    plain = environment.plain_kernels()
    return {name: kernel for name, kernel in fused.items() if kernel and name not in plain}


_chosen = cache(chosen)


def serves(op: str, tensor: Tensor) -> bool:
    """Whether the tensor's device has a fused kernel for `op`."""
    return op in _chosen(tensor.device.type)


def on_npu(op: str, x: Tensor) -> bool:
    """Whether Ascend has a fused kernel for `op`, and `x` meets their common limits."""
    return x.device.type == "npu" and serves(op, x) and x.dtype in _NPU_TYPES and x.numel() > 0


@cache
def torch_npu() -> ModuleType:
    return importlib.import_module("torch_npu")


def _npu_is_recent() -> bool:
    """Whether the NPU is an Atlas A2 or later. The numbers in the 240s are inference chips."""
    chip = torch_npu().npu.utils.get_soc_version()
    return chip >= 220 and not 240 <= chip < 250


def _cann_accumulates_gemms() -> bool:
    """Whether CANN has the kernel. torch_npu declares the operator even where CANN lacks it."""
    with suppress(OSError):
        has_kernel = hasattr(ctypes.CDLL("libopapi.so"), "aclnnGroupedMatmulAdd")
        return has_kernel and hasattr(torch.ops.npu, "npu_grouped_matmul_add_") and _npu_is_recent()
    return False


def _has_flash_attention() -> bool:
    """Whether torch was built with flash attention. ROCm's form of it has other limits."""
    return torch.backends.cuda.is_flash_attention_available() and not torch.version.hip


@cache
def apex() -> ModuleType | None:
    with suppress(ImportError):
        return importlib.import_module("fused_weight_gradient_mlp_cuda")
    return None
