"""The kernels whose best form depends on the device."""

from __future__ import annotations

from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_HALF = (torch.float16, torch.bfloat16)


def grouped_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    allowed: Tensor | None,
    causal: bool,
    dropout: float,
    scale: float,
) -> Tensor:
    """Attention on `[batch, heads, sequence, size]`, equally many query heads to each K/V head."""
    ratio = query.size(1) // key.size(1)
    shared = ratio > 1 and _fused_kernel_shares_kv(query, allowed)
    if ratio > 1 and not shared:
        key, value = (_one_per_query_head(tensor, ratio) for tensor in (key, value))
    return F.scaled_dot_product_attention(
        query, key, value, allowed, dropout, causal, scale=scale, enable_gqa=shared
    )


def _fused_kernel_shares_kv(query: Tensor, allowed: Tensor | None) -> bool:
    """Where it does not, `enable_gqa` silently builds the sequence x sequence matrix."""
    if query.device.type == "cuda":
        flash = query.dtype in _HALF and allowed is None and query.size(-1) <= 256
        return flash and torch.cuda.get_device_capability(query.device) >= (8, 0)
    return query.device.type != "cpu" or torch.__version__ >= "2.9"


def _one_per_query_head(tensor: Tensor, ratio: int) -> Tensor:
    """A view for a single K/V head, and a copy otherwise."""
    return tensor[:, :, None].expand(-1, -1, ratio, -1, -1).flatten(1, 2)


def accumulate_weight_gradient(main_grad: Tensor, gradient: Tensor, input: Tensor) -> None:
    """`main_grad += gradient.T @ input`, with no temporary where the device allows."""
    if main_grad.dtype == gradient.dtype:
        main_grad.addmm_(gradient.t(), input)
    elif main_grad.is_cuda and main_grad.dtype == torch.float32 and (apex := _apex_kernels()):
        apex.wgrad_gemm_accum_fp32(input.contiguous(), gradient.contiguous(), main_grad)
    else:
        main_grad.add_(gradient.t() @ input)


@cache
def _apex_kernels() -> Any:
    try:
        import fused_weight_gradient_mlp_cuda
    except ImportError:
        return None
    return fused_weight_gradient_mlp_cuda
