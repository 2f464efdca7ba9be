"""FP8's casts. Those with a scale for each block are in `blocks`."""

import enum

import torch
import torch.distributed as dist

from . import blocks


class DType(enum.IntEnum):
    kByte, kInt32, kFloat32, kFloat16, kBFloat16 = 0, 2, 4, 5, 6
    kFloat8E4M3, kFloat8E5M2, kFloat4E2M1 = 7, 8, 10


TORCH_TYPES = {
    DType.kFloat32: torch.float32,
    DType.kFloat16: torch.float16,
    DType.kBFloat16: torch.bfloat16,
    DType.kFloat8E4M3: torch.float8_e4m3fn,
    DType.kFloat8E5M2: torch.float8_e5m2,
}


def is_fp8(tensor):
    return hasattr(tensor, "_fp8_dtype")


def as_float(tensor, columnwise=None):
    """A GEMM takes the values whose blocks run along its sum: `columnwise` says which."""
    if not is_fp8(tensor):
        return tensor.float()
    if not hasattr(tensor, "_scale_inv"):
        return blocks.as_float(tensor, TORCH_TYPES[int(tensor._fp8_dtype)], columnwise)
    raw = tensor._transpose.movedim(0, -1) if tensor._data is None else tensor._data
    return raw.view(TORCH_TYPES[int(tensor._fp8_dtype)]).float() * tensor._scale_inv


def _scale_for(x, quantizer, largest):
    amax = torch.cat([x.float().abs().flatten(), torch.zeros(1)]).max()[None]
    kind = type(quantizer).__name__
    if kind == "Float8Quantizer":  # delayed scaling
        quantizer.amax.copy_(quantizer.amax.maximum(amax).view_as(quantizer.amax))
        return quantizer.scale.view(1)
    if kind != "Float8CurrentScalingQuantizer":
        raise NotImplementedError(f"The stand-in has no {kind}.")
    if quantizer.with_amax_reduction:
        dist.all_reduce(amax, dist.ReduceOp.MAX, quantizer.amax_reduction_group)
    return (largest / amax).where(amax > 0, 1.0)


def quantize(x, quantizer, out=None, noop=None):
    from transformer_engine.pytorch import Float8Tensor, Float8TensorStorage

    if quantizer is None:
        return x
    dtype = TORCH_TYPES[int(quantizer.dtype)]
    if type(quantizer).__name__ in blocks.QUANTIZERS:
        return blocks.quantize(x, quantizer, dtype, out)
    largest = torch.finfo(dtype).max
    scale = _scale_for(x.detach(), quantizer, largest)
    raw = (x.detach().float() * scale).clamp(-largest, largest).to(dtype).view(torch.uint8)
    raw = raw.contiguous()
    transposed = fp8_transpose(raw, quantizer.dtype) if quantizer.columnwise_usage else None
    if out is not None:
        if out._data is None:
            out._data = raw
        out._data.data.copy_(raw.view(out._data.shape))  # It may lie in DDP's buffer.
        out._scale_inv = 1 / scale
        out._transpose, out._transpose_invalid = transposed, transposed is None
        return out
    fields = {
        "data": raw,
        "data_transpose": transposed,
        "fp8_dtype": quantizer.dtype,
        "fp8_scale_inv": 1 / scale,
        "quantizer": quantizer,
    }
    if quantizer.internal:
        return Float8TensorStorage(fake_dtype=x.dtype, **fields)
    return Float8Tensor(shape=x.shape, dtype=x.dtype, **fields)


def compute_amax(x, amax):
    amax.copy_(x.detach().float().abs().max())


def multi_tensor_compute_scale_and_scale_inv(chunk, overflow, lists, largest, powers, epsilon):
    assert not powers
    for amax, scale, inverse in zip(*lists, strict=True):
        scale.copy_((largest / amax.clamp(min=epsilon)).where(amax > 0, 1.0))
        inverse.copy_(1 / scale)


def dequantize(tensor, dtype):
    return as_float(tensor).to(TORCH_TYPES[int(dtype)])


def fp8_transpose(raw, dtype, out=None):
    return raw.movedim(-1, 0).contiguous() if out is None else out.copy_(raw.movedim(-1, 0))


def swap_first_dims(tensor, out):
    return out.copy_(tensor.transpose(0, 1))


def bgrad_quantize(gradient, quantizer):
    return gradient.flatten(0, -2).sum(0), quantize(gradient, quantizer)


def split_quantize(x, counts, quantizers, *args, **options):
    return list(map(quantize, x.split(list(counts)), quantizers))


def create_empty_quantized_tensor(quantizer, shape, dtype, device, pin_memory):
    alone = quantizer.copy()
    alone.internal = alone.with_amax_reduction = False
    return quantize(torch.zeros(tuple(shape), dtype=dtype), alone)


def fused_multi_row_padding(source, target, source_counts, target_counts):
    target.zero_()
    for rows, into in zip(source.split(source_counts), target.split(target_counts), strict=True):
        shared = min(len(rows), len(into))
        into[:shared] = rows[:shared]


fused_multi_row_unpadding = fused_multi_row_padding
