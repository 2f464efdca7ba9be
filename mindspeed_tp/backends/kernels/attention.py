"""Calls `scaled_dot_product_attention` with arguments that its fused kernels accept."""

from __future__ import annotations

import importlib

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend

from mindspeed_tp.backends.kernels import late_queries


def grouped_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    allowed: Tensor | None,
    causal: bool,
    dropout: float,
    scale: float,
) -> Tensor:
    """Attends on `[batch, heads, sequence, size]`, with equally many query heads per K/V head.

    `allowed` is True where a query sees a key. `causal` aligns the last query with the last key. If
    no fused kernel fits the arguments, torch silently builds the sequence x sequence matrix.
    """
    value_size, ratio = value.size(-1), query.size(1) // key.size(1)
    query, key, value = with_one_head_size(query, key, value)
    offset = causal and query.size(2) != key.size(2)
    causal = causal and not offset  # torch's flag aligns the first query with the first key.
    if ratio > 1 and query.device.type == "cuda":
        use_gqa = _cuda_kernel_has_gqa(query, key, value, allowed, dropout, causal, offset)
    else:
        use_gqa = ratio > 1 and (not query.is_cpu or torch.__version__ >= "2.9")
    if ratio > 1 and not use_gqa:
        key, value = (_one_per_query_head(tensor, ratio) for tensor in (key, value))
    if offset and late_queries.fits(query, key, value, dropout):
        return late_queries.LateQueries.apply(query, key, value, scale)[..., :value_size]
    if offset:
        allowed = _causal_from_the_end(query, key)
    if allowed is not None and query.device.type == "npu":
        allowed = _as_npu_mask(allowed, query, key)
    output = F.scaled_dot_product_attention(
        query, key, value, allowed, dropout, causal, scale=scale, enable_gqa=use_gqa
    )
    return output if output.size(-1) == value_size else output[..., :value_size]


def with_one_head_size(*tensors: Tensor) -> list[Tensor]:
    """Zero-pads the last dimensions to one size, which on an accelerator is a multiple of 8."""
    size = max(tensor.size(-1) for tensor in tensors)
    size += 0 if tensors[0].is_cpu else -size % 8
    return [t if t.size(-1) == size else F.pad(t, (0, size - t.size(-1))) for t in tensors]


def _causal_from_the_end(query: Tensor, key: Tensor) -> Tensor:
    queries, keys = query.size(2), key.size(2)
    if query.device.type == "cuda":  # CUDA's kernels need no mask tensor for this.
        # Given the true sizes, torch would allocate a tensor of that size on the host.
        bias = importlib.import_module("torch.nn.attention.bias").causal_lower_right(1, 1)
        bias.seq_len_q, bias.seq_len_kv = queries, keys
        return bias
    return query.new_ones(1, 1, queries, keys, dtype=torch.bool).tril_(keys - queries)


def _as_npu_mask(allowed: Tensor, query: Tensor, key: Tensor) -> Tensor:
    """Expands a mask for Ascend, which broadcasts only over heads, or over heads and batch."""
    batch = len(allowed) if allowed.size(1) == 1 else len(query)
    return allowed.expand(batch, -1, query.size(2), key.size(2))


def _cuda_kernel_has_gqa(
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
    except RuntimeError:  # The user has disabled every kernel that could run this.
        return False
    return choice in (SDPBackend.FLASH_ATTENTION.value, SDPBackend.CUDNN_ATTENTION.value)


def _one_per_query_head(tensor: Tensor, ratio: int) -> Tensor:
    """Repeats each K/V head `ratio` times. That is a view for one head, and a copy for more."""
    return tensor[:, :, None].expand(-1, -1, ratio, -1, -1).flatten(1, 2)
