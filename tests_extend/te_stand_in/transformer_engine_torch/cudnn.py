"""cuDNN's fused attention on an H100: which calls TE gives it, which it rejects, and its values.

TE's choice follows `nvte_get_fused_attn_backend` at cuDNN 9.15. The rejections are those of
cudnn-frontend's `sdpa_support_surface.h`, for any cuDNN from 9.7 on.
"""

import enum
import inspect
from itertools import pairwise
from typing import NamedTuple

import torch

from .fp8 import DType, as_float, is_fp8

NVTE_Fused_Attn_Backend = enum.IntEnum(
    "NVTE_Fused_Attn_Backend",
    "NVTE_No_Backend NVTE_F16_max512_seqlen NVTE_F16_arbitrary_seqlen NVTE_FP8",
    start=-1,
)
#: The descriptor of each graph that cuDNN would have built in this process.
cudnn_graphs = set()


def get_fused_attn_backend(is_training, dtype, _, layout, bias, mask, softmax, dropout, *sizes):
    _, _, queries, keys, key_size, value_size, before, after, *_ = sizes
    widths, backends = (key_size, value_size), NVTE_Fused_Attn_Backend
    if dtype in (DType.kFloat8E4M3, DType.kFloat8E5M2):
        fits = widths == (128, 128) and "BOTTOM_RIGHT" not in mask.name and before < 0
        fits &= not layout.name.startswith("NVTE_T") and softmax.name == "NVTE_VANILLA_SOFTMAX"
        return backends.NVTE_FP8 if fits else backends.NVTE_No_Backend
    fits = dtype in (DType.kFloat16, DType.kBFloat16) and bias.name == "NVTE_NO_BIAS"
    fits &= all(size % 8 == 0 and size <= 256 for size in widths)
    if is_training and min(widths) >= 128 and key_size != value_size:
        fits &= widths == (192, 128)
    if "BOTTOM_RIGHT" in mask.name:  # TE does not look at the dropout here, though cuDNN does.
        fits &= queries <= keys
    if before >= 0 or after > 0:
        fits &= queries <= keys and not dropout
    return backends.NVTE_F16_arbitrary_seqlen if fits else backends.NVTE_No_Backend


class _Call(NamedTuple):
    scale: float
    dropout: float
    layout: str
    mask: str
    window: tuple
    #: Where each sequence's queries and keys begin, with padding and without.
    bounds: tuple
    padded_bounds: tuple

    @property
    def is_packed(self):
        return self.layout.startswith("NVTE_T")


def fused_attn_fwd(_, __, is_training, scale, dropout, zero_fill, layout, *more):
    *_, mask, softmax, window, _, q_ends, k_ends, q, k, v, _, q_padded, k_padded = more[:-10]
    sinks = None if softmax.name == "NVTE_VANILLA_SOFTMAX" else more[-5]
    call = _Call(
        scale, dropout, layout.name, mask.name, window, (q_ends, k_ends), (q_padded, k_padded)
    )
    assert call.is_packed or not _model_got_packed_input(), (
        "Packed input must stay thd: in any other format cuDNN builds a graph for each length."
    )
    _build_graph(call, q, k, v, sinks)
    seed = torch.randint(2**62, (1,)) if dropout else torch.zeros(1).long()
    statistics = [torch.zeros(1)] * (1 + is_fp8(q))  # The backward pass here has no use for them.
    output = _attend(call, seed, *map(_values, (q, k, v)), sinks)
    return [output, *statistics, seed, *[sinks] * (sinks is not None)]


def fused_attn_bwd(_, __, scale, dropout, zero_fill, layout, *more):
    first = next(index for index, each in enumerate(more) if torch.is_tensor(each))
    mask, _, window, _, _, q_ends, k_ends, q, k, v, _, gradient = more[first - 5 : first + 7]
    saved, q_padded, k_padded = more[-7:-4]
    seed, *sinks = saved[1 + is_fp8(q) :]
    call = _Call(
        scale, dropout, layout.name, mask.name, window, (q_ends, k_ends), (q_padded, k_padded)
    )
    assert call.is_packed or len(q) > 1 or len(k) > 1, "cuDNN has no backward for one token."
    assert is_fp8(gradient) or gradient.is_contiguous()
    q, k, v, gradient = map(_values, (q, k, v, gradient))
    inputs = [each.detach().requires_grad_() for each in (q, k, v, *sinks)]
    with torch.enable_grad():
        output = _attend(call, seed, *inputs)
    dq, dk, dv, *of_sinks = torch.autograd.grad(output, inputs, gradient.view_as(output))
    return [dq.contiguous(), dk.contiguous(), dv.contiguous(), None, *(of_sinks or [None])]


def _values(tensor):
    """In FP8 the real kernels also cast the probabilities and the results, which these do not."""
    return (
        as_float(tensor).to(getattr(tensor, "dtype", torch.bfloat16)) if is_fp8(tensor) else tensor
    )


def _model_got_packed_input():
    frame = inspect.currentframe()
    while frame := frame.f_back:
        code = frame.f_code
        if "packed_seq_params" in code.co_varnames and frame.f_locals.get("packed_seq_params"):
            return True
    return False


def _bucket(tokens):
    return (
        max(1024, 1 << (tokens - 1).bit_length()) if tokens <= 2**15 else -(-tokens // 2**15) << 15
    )


def _build_graph(call, q, k, v, sinks):
    parts = call.layout.split("_")[1:]
    for tensor, part in zip((q, k, v), parts + parts[-1:] * (3 - len(parts)), strict=True):
        is_interleaved = "2" in part or "3" in part
        assert is_interleaved or tensor.is_contiguous(), f"{call.layout} has other strides."
    queries, keys = (_bucket(len(each)) if call.is_packed else len(each) for each in (q, k))
    is_late = "BOTTOM_RIGHT" in call.mask and (call.is_packed or queries != keys)
    assert not (is_late and call.dropout), "cuDNN has no dropout under a bottom-right mask."
    assert not (is_late and call.window[0] >= 0 and queries == keys), "cuDNN 9.9 refuses this."
    if queries == 1:
        assert "CAUSAL" not in call.mask, "cuDNN 9.9 takes no causal mask for a single query."
        assert call.window[1] < 0 and sinks is None, "cuDNN has no such kernel for a single query."
    sizes = queries, keys, q.shape[1:], k.shape[1:], v.shape[1:]
    cudnn_graphs.add((*sizes, call.layout, call.mask, tuple(call.window), call.dropout, is_fp8(q)))


def _attend(call, seed, q, k, v, sinks=None):
    generator = torch.Generator().manual_seed(int(seed))
    if not call.is_packed:
        assert call.layout.startswith("NVTE_SB") and "PADDING" not in call.mask
        return _attend_one(call, generator, q, k, v, sinks).contiguous()
    runs = []
    for ends, padded in zip(call.bounds, call.padded_bounds, strict=True):
        starts = (ends if padded is None else padded).tolist()
        lengths = [stop - start for start, stop in pairwise(ends.tolist())]
        runs.append([slice(start, start + n) for start, n in zip(starts, lengths, strict=False)])
    output = q.new_zeros(len(q), q.size(1), v.size(2))
    for own, seen in zip(*runs, strict=True):
        assert own.stop <= len(q) and seen.stop <= len(k), "The bounds pass the tensors' ends."
        inputs = q[own, None], k[seen, None], v[seen, None]
        output[own] = _attend_one(call, generator, *inputs, sinks)[:, 0]
    return output


def _attend_one(call, generator, q, k, v, sinks):
    """On `[sequence, batch, heads, size]`, with sums in float32."""
    k, v = (each.float().repeat_interleave(q.size(2) // each.size(2), 2) for each in (k, v))
    scores = torch.einsum("qbhd,kbhd->bhqk", q.float(), k) * call.scale
    first = len(k) - len(q) if "BOTTOM_RIGHT" in call.mask else 0
    ahead = torch.arange(len(k)) - torch.arange(first, first + len(q))[:, None]
    before, after = (len(q) + len(k) if reach < 0 else reach for reach in call.window)
    scores = scores.masked_fill((ahead < -before) | (ahead > after), -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.expand(*scores.shape[:-1], 1)], dim=-1)
    weights = scores.softmax(-1)[..., : len(k)]
    if call.dropout:
        kept = torch.rand(weights.shape, generator=generator) >= call.dropout
        weights = weights * kept / (1 - call.dropout)
    return torch.einsum("bhqk,kbhd->qbhd", weights, v).to(q.dtype)
