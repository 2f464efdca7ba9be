"""The kernels whose best form depends on the device."""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from functools import cache
from itertools import accumulate
from types import ModuleType

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend

_NPU_TYPES = (torch.float16, torch.bfloat16, torch.float32)


def chosen(device: str) -> dict[str, str]:
    """For each job, the kernel that `device` uses where its constraints hold."""
    npu, apex = device == "npu", device == "cuda" and apex_kernels()
    return {
        "attention": "npu_fusion_attention" if npu else "scaled_dot_product_attention",
        "RMSNorm": "npu_rms_norm" if npu else "torch's",
        "SwiGLU": "npu_swiglu" if npu else "Megatron's",
        "experts": {"npu": "npu_grouped_matmul", "cuda": "grouped_mm"}.get(device, "one by one"),
        "weight gradients": "Apex's fused accumulation" if apex else "torch's",
    }


def grouped_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    allowed: Tensor | None,
    causal: bool,
    dropout: float,
    scale: float,
) -> Tensor:
    """Attention on `[batch, heads, sequence, size]`, equally many query heads to each K/V head.

    `causal` aligns the last query with the last key.
    Where no fused kernel fits its arguments, torch silently builds the sequence x sequence matrix.
    On Ascend the fused kernel behind this call is `npu_fusion_attention`.
    """
    value_size, ratio = value.size(-1), query.size(1) // key.size(1)
    query, key, value = _with_one_head_size(query, key, value)
    offset = causal and query.size(2) != key.size(2)
    causal = causal and not offset  # torch's flag aligns the first with the first.
    if ratio > 1 and query.device.type == "cuda":
        shared = _cuda_kernel_shares_kv(query, key, value, allowed, dropout, causal, offset)
    else:
        shared = ratio > 1 and (not query.is_cpu or torch.__version__ >= "2.9")
    if ratio > 1 and not shared:
        key, value = (_one_per_query_head(tensor, ratio) for tensor in (key, value))
    if offset:
        allowed = _causal_from_the_end(query, key)
    if allowed is not None and query.device.type == "npu":
        allowed = _as_npu_mask(allowed, query, key)
    output = F.scaled_dot_product_attention(
        query, key, value, allowed, dropout, causal, scale=scale, enable_gqa=shared
    )
    return output if output.size(-1) == value_size else output[..., :value_size]


def _with_one_head_size(*tensors: Tensor) -> list[Tensor]:
    """Padded with zeros; on an accelerator, to a multiple of 8."""
    size = max(tensor.size(-1) for tensor in tensors)
    size += 0 if tensors[0].is_cpu else -size % 8
    return [t if t.size(-1) == size else F.pad(t, (0, size - t.size(-1))) for t in tensors]


def _causal_from_the_end(query: Tensor, key: Tensor) -> Tensor:
    queries, keys = query.size(2), key.size(2)
    if query.device.type == "cuda":  # Its kernels need no matrix for this.
        # torch would take the true sizes as those of a tensor to allocate on the host.
        bias = importlib.import_module("torch.nn.attention.bias").causal_lower_right(1, 1)
        bias.seq_len_q, bias.seq_len_kv = queries, keys
        return bias
    return query.new_ones(1, 1, queries, keys, dtype=torch.bool).tril_(keys - queries)


def _as_npu_mask(allowed: Tensor, query: Tensor, key: Tensor) -> Tensor:
    """Its kernel broadcasts a mask over the heads, or over heads and batch, and in no other way."""
    batch = len(allowed) if allowed.size(1) == 1 else len(query)
    return allowed.expand(batch, -1, query.size(2), key.size(2))


def _cuda_kernel_shares_kv(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    allowed: Tensor | None,
    dropout: float,
    causal: bool,
    from_the_end: bool,
) -> bool:
    if from_the_end:  # For that mask torch tries flash attention first, and never cuDNN's.
        call = torch.backends.cuda.SDPAParams(query, key, value, None, dropout, False, True)
        return torch.backends.cuda.can_use_flash_attention(call)
    # torch's order of kernels depends on the GPU, so it is asked which one it would take.
    try:
        choice = torch._fused_sdp_choice(
            query, key, value, allowed, dropout, causal, enable_gqa=True
        )
    except RuntimeError:  # The user has turned off all that could.
        return False
    return choice in (SDPBackend.FLASH_ATTENTION.value, SDPBackend.CUDNN_ATTENTION.value)


def _one_per_query_head(tensor: Tensor, ratio: int) -> Tensor:
    """A view for a single K/V head, and a copy otherwise."""
    return tensor[:, :, None].expand(-1, -1, ratio, -1, -1).flatten(1, 2)


def rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    """Over the last dimension. torch's own is fused on CUDA, but not on Ascend."""
    if _fits_npu_kernel(x) and x.dtype == weight.dtype:
        return _torch_npu().npu_rms_norm(x, weight, epsilon)[0]
    return F.rms_norm(x, weight.shape, weight, epsilon)


def swiglu(gate_and_up: Tensor) -> Tensor:
    if _fits_npu_kernel(gate_and_up):
        return _torch_npu().npu_swiglu(gate_and_up.contiguous(), -1)
    gate, up = gate_and_up.chunk(2, dim=-1)
    return F.silu(gate) * up


def grouped_product(x: Tensor, matrices: Sequence[Tensor], counts: Sequence[int]) -> Tensor:
    """Each run of `counts` rows of `x` times its own matrix: `[rows, in] @ [in, out]`.

    It is not differentiable.
    """
    if _fits_npu_grouped_kernel(x, matrices):
        ends = _run_ends(counts, x, torch.int64)
        return _torch_npu().npu_grouped_matmul(
            [x], list(matrices), group_list=ends, split_item=2, group_type=0
        )[0]
    if _fits_cuda_grouped_kernel(x, matrices[0]):
        by_column = torch.stack([matrix.t() for matrix in matrices]).transpose(1, 2)
        return torch._grouped_mm(x, by_column, _run_ends(counts, x, torch.int32))
    output = x.new_empty(len(x), matrices[0].size(1))
    for rows, matrix, into in zip(x.split(counts), matrices, output.split(counts), strict=True):
        torch.mm(rows, matrix, out=into)
    return output


def _run_ends(counts: Sequence[int], like: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.tensor(list(accumulate(counts)), dtype=dtype).to(like.device, non_blocking=True)


def _fits_npu_grouped_kernel(x: Tensor, matrices: Sequence[Tensor]) -> bool:
    """The limits that `torch_npu` documents for a list of matrices."""
    is_small = 2 <= len(matrices) <= 128 and max(matrices[0].shape) < 65536
    return _fits_npu_kernel(x) and x.element_size() == 2 and is_small


def _fits_cuda_grouped_kernel(x: Tensor, matrix: Tensor) -> bool:
    """Elsewhere torch has no such call, or loops over the groups itself."""
    if x.device.type != "cuda" or x.dtype != torch.bfloat16 or torch.__version__ < "2.9":
        return False
    aligned = len(x) > 0 and all(size % 8 == 0 for size in matrix.shape)
    return aligned and torch.cuda.get_device_capability(x.device)[0] in (9, 10)


def _fits_npu_kernel(x: Tensor) -> bool:
    return x.device.type == "npu" and x.dtype in _NPU_TYPES and 2 <= x.dim() <= 8 and x.numel() > 0


@cache
def _torch_npu() -> ModuleType:
    return importlib.import_module("torch_npu")


def accumulate_weight_gradient(main_grad: Tensor, gradient: Tensor, input: Tensor) -> None:
    """`main_grad += gradient.T @ input`, with no temporary where the device allows."""
    fits_apex = main_grad.device.type == "cuda" and main_grad.dtype == torch.float32
    if main_grad.dtype == gradient.dtype:
        main_grad.addmm_(gradient.t(), input)
    elif fits_apex and len(input) and (apex := apex_kernels()):
        apex.wgrad_gemm_accum_fp32(input.contiguous(), gradient.contiguous(), main_grad)
    else:
        main_grad.add_(gradient.t() @ input)


@cache
def apex_kernels() -> ModuleType | None:
    try:
        import fused_weight_gradient_mlp_cuda
    except ImportError:
        return None
    return fused_weight_gradient_mlp_cuda
