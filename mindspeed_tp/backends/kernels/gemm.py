"""Grouped GEMMs for experts, and GEMMs that accumulate into a weight's gradient."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from mindspeed_tp.backends.from_host import to_device
from mindspeed_tp.backends.kernels.available import apex, on_npu, serves, torch_npu

_NPU_MAX_GROUPS = 128
_NPU_WIDTH_LIMIT = 65536


def grouped_gemm(x: Tensor, matrices: Sequence[Tensor], counts: Sequence[int]) -> Tensor:
    """Multiplies the next `counts[i]` rows of `x` by `matrices[i]`, for each i, without autograd.

    `[rows, in] @ [in, out]` gives `[rows, out]`.
    """
    if len(matrices) > 1 and _fits_npu("experts", len(matrices), x, matrices[0]):
        ends = _group_ends(counts, x, torch.int64)
        return torch_npu().npu_grouped_matmul(
            [x], list(matrices), group_list=ends, split_item=2, group_type=0
        )[0]
    if _fits_cuda(x, matrices[0]):
        by_column = torch.stack([matrix.t() for matrix in matrices]).transpose(1, 2)
        return torch._grouped_mm(x, by_column, _group_ends(counts, x, torch.int32))
    output = x.new_empty(len(x), matrices[0].size(1))
    for rows, matrix, into in zip(x.split(counts), matrices, output.split(counts), strict=True):
        torch.mm(rows, matrix, out=into)
    return output


def grouped_weight_gradients(
    gradient: Tensor, input: Tensor, counts: Sequence[int]
) -> Tensor | None:
    """Computes `[rows, out].T @ [rows, in]` for each group of `counts` rows, in one kernel.

    Returns float32 `[groups, out, in]`, or None if the device has no such kernel.
    """
    if not _fits_npu("weight-gradients", len(counts), gradient, input):
        return None
    sums = gradient.new_zeros(len(counts), gradient.size(1), input.size(1), dtype=torch.float32)
    ends = _group_ends(counts, gradient, torch.int64)
    torch_npu().npu_grouped_matmul_add_(sums.flatten(0, 1), gradient, input, ends)
    return sums


def accumulate_weight_gradient(main_grad: Tensor, gradient: Tensor, input: Tensor) -> None:
    """Computes `main_grad += gradient.T @ input`, with no temporary if the device allows."""
    is_fused = main_grad.dtype == torch.float32 and serves("weight-gradients", input)
    if main_grad.dtype == gradient.dtype:
        main_grad.addmm_(gradient.t(), input)
    elif is_fused and _fits_npu("weight-gradients", 1, gradient, input):
        ends = input.new_full((1,), len(input), dtype=torch.int64)
        torch_npu().npu_grouped_matmul_add_(
            main_grad, gradient.contiguous(), input.contiguous(), ends
        )
    elif is_fused and input.device.type == "cuda" and len(input) and (kernels := apex()):
        kernels.wgrad_gemm_accum_fp32(input.contiguous(), gradient.contiguous(), main_grad)
    else:
        main_grad.add_(gradient.t() @ input)


def _group_ends(counts: Sequence[int], like: Tensor, dtype: torch.dtype) -> Tensor:
    return to_device(torch.tensor(list(accumulate(counts)), dtype=dtype, device="cpu"), like.device)


def _fits_npu(op: str, groups: int, x: Tensor, other: Tensor) -> bool:
    """Whether the operands meet the limits that `torch_npu` documents for its grouped GEMM."""
    is_small = groups <= _NPU_MAX_GROUPS and max(x.size(1), other.size(1)) < _NPU_WIDTH_LIMIT
    return on_npu(op, x) and x.element_size() == 2 and x.dtype == other.dtype and is_small


def _fits_cuda(x: Tensor, matrix: Tensor) -> bool:
    """Whether torch has a real grouped kernel for these operands, and not just a loop."""
    if x.device.type != "cuda" or x.dtype != torch.bfloat16 or not serves("experts", x):
        return False
    aligned = len(x) > 0 and all(size % 8 == 0 for size in matrix.shape)
    return aligned and torch.cuda.get_device_capability(x.device)[0] in (9, 10)
