"""FP8 with a power of two as the scale of each block, stored as TE's Python code expects it.

The blockwise recipe has blocks of 1 x 128 or 128 x 128, and stores its columnwise copy transposed.
MXFP8 has blocks of 1 x 32, and stores each scale as an exponent.
"""

import torch
import torch.nn.functional as F

QUANTIZERS = ("Float8BlockQuantizer", "MXFP8Quantizer")
_EXPONENT_BIAS = 127


def _spread(scales, block, shape):
    """Repeats each block's scale for all of its entries."""
    scales = scales.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)
    return scales[: shape[0], : shape[1]]


def _cast(matrix, block, dtype):
    """Returns the bytes, and the factor that restores each block's values."""
    amax = matrix.new_zeros(0, -(-matrix.size(1) // block[1]))
    if matrix.size(1) == 0:
        amax = matrix.new_zeros(-(-len(matrix) // block[0]), 0)
    elif matrix.numel():
        amax = F.max_pool2d(matrix.abs()[None], block, ceil_mode=True)[0]
    scales = (amax / torch.finfo(dtype).max).log2().ceil().clamp(min=-126).exp2()
    raw = (matrix / _spread(scales, block, matrix.shape)).to(dtype).view(torch.uint8)
    return raw.contiguous(), scales


def _padded(scales, *multiples):
    rows, columns = (-size % each for size, each in zip(scales.shape, multiples, strict=True))
    return F.pad(scales, (0, columns, 0, rows)).contiguous()


def _blockwise(x, dtype, columnwise, is_square):
    matrix = x.flatten(0, -2).t() if columnwise else x.flatten(0, -2)
    raw, scales = _cast(matrix, (128 if is_square else 1, 128), dtype)
    shape = x.movedim(-1, 0).shape if columnwise else x.shape
    return raw.view(shape), _padded(scales if is_square else scales.t(), 1, 4)


def _mxfp8(x, dtype, columnwise):
    matrix = x.flatten(0, -2)
    assert not any(size % 32 for size in matrix.shape), "MXFP8 needs multiples of 32."
    raw, scales = _cast(matrix, (32, 1) if columnwise else (1, 32), dtype)
    exponents = (scales.log2() + _EXPONENT_BIAS).to(torch.uint8)
    return raw.view(x.shape), _padded(exponents, *((4, 128) if columnwise else (128, 4)))


def quantize(x, quantizer, dtype, out):
    import transformer_engine.pytorch as te

    is_mxfp8, values, fields = isinstance(quantizer, te.MXFP8Quantizer), x.detach().float(), {}
    is_square = getattr(quantizer, "block_scaling_dim", 1) == 2
    for side in ("rowwise", "columnwise"):
        data = scales = None
        if getattr(quantizer, f"{side}_usage"):
            how = values, dtype, side == "columnwise"
            data, scales = _mxfp8(*how) if is_mxfp8 else _blockwise(*how, is_square)
        fields |= {f"{side}_data": data, f"{side}_scale_inv": scales}
    if out is not None:
        for name, new in fields.items():
            if new is None or (old := getattr(out, f"_{name}")) is None:
                setattr(out, f"_{name}", new)
            else:
                old.data.copy_(new.view(old.shape))  # It may lie in DDP's buffer.
        return out
    fields |= {"with_gemm_swizzled_scales": False} if is_mxfp8 else {"is_2D_scaled": is_square}
    fields |= {"fp8_dtype": quantizer.dtype, "quantizer": quantizer}
    if quantizer.internal:
        storage = te.MXFP8TensorStorage if is_mxfp8 else te.Float8BlockwiseQTensorStorage
        return storage(fake_dtype=x.dtype, **fields)
    tensor = te.MXFP8Tensor if is_mxfp8 else te.Float8BlockwiseQTensor
    return tensor(shape=x.shape, dtype=x.dtype, **fields)


def as_float(tensor, dtype, columnwise):
    columnwise = tensor._rowwise_data is None if columnwise is None else columnwise
    side = "columnwise" if columnwise else "rowwise"
    raw, scales = (getattr(tensor, f"_{side}_{name}") for name in ("data", "scale_inv"))
    assert raw is not None, f"The kernel reads the {side} copy."
    values = raw.view(dtype).float()
    if scales.dtype == torch.uint8:
        scales, block = (scales.float() - _EXPONENT_BIAS).exp2(), (32, 1) if columnwise else (1, 32)
        return values * _spread(scales, block, values.flatten(0, -2).shape).reshape(values.shape)
    scales, block = (scales, (128, 128)) if tensor._is_2D_scaled else (scales.t(), (1, 128))
    matrix = values.flatten(1) if columnwise else values.flatten(0, -2)
    values = values * _spread(scales, block, matrix.shape).reshape(values.shape)
    return values.movedim(0, -1) if columnwise else values
