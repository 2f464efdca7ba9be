"""Kernels that process each token independently: RMSNorm, SwiGLU and RoPE."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from mindspeed_tp.backends.kernels.available import on_npu, torch_npu


def rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    """Normalises over the last dimension. torch's own is fused on CUDA, but not on Ascend."""
    if on_npu("rmsnorm", x) and 2 <= x.dim() <= 8 and x.dtype == weight.dtype:
        return torch_npu().npu_rms_norm(x, weight, epsilon)[0]
    return F.rms_norm(x, weight.shape, weight, epsilon)


def swiglu(gate_and_up: Tensor) -> Tensor:
    if on_npu("swiglu", gate_and_up) and 2 <= gate_and_up.dim() <= 8:
        return torch_npu().npu_swiglu(gate_and_up.contiguous(), -1)
    gate, up = gate_and_up.chunk(2, dim=-1)
    return F.silu(gate) * up


def rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """Applies RoPE to `[sequence, batch, heads, size]`, pairing neighbours if `interleaved`.

    `cos` and `sin` are `[sequence, 1 or batch, 1, size]`.
    """
    if _fits_npu_rotation(x, cos, interleaved):
        mode = "interleave" if interleaved else "half"
        return torch_npu().npu_rotary_mul(x.contiguous(), cos, sin, mode)
    if interleaved:
        rotated = torch.stack([-x[..., 1::2], x[..., ::2]], dim=-1).flatten(-2)
    else:
        first, second = x.chunk(2, dim=-1)
        rotated = torch.cat([-second, first], dim=-1)
    return x * cos + rotated * sin


def _fits_npu_rotation(x: Tensor, cos: Tensor, interleaved: bool) -> bool:
    length, batch, heads, size = x.shape
    is_small = size < 896 and batch * heads < 1000
    broadcasts = cos.shape in [(length, rows, 1, size) for rows in (1, 1 if interleaved else batch)]
    return on_npu("rope", x) and is_small and broadcasts and not cos.requires_grad
