"""cuBLAS goes by columns, so its `A @ B` is torch's `B @ A`."""

from .fp8 import TORCH_TYPES, as_float, is_fp8, quantize
from .overlap import CommOverlapType


def _product(a, transpose_a, b, transpose_b):
    for operand in (a, b):
        assert is_fp8(operand) or operand.is_contiguous(), "The kernel reads contiguous memory."
    left, right = as_float(b, transpose_b), as_float(a, not transpose_a).flatten(0, -2)
    left = left.flatten(0, -2).t() if transpose_b else left
    assert not is_fp8(a) or left.size(-1) % 16 == 0, "FP8 sums over a multiple of 16."
    return left @ (right.t() if transpose_a else right)


def _with_bias(result, b, bias, is_backward):
    """The result, and the bias's gradient."""
    if bias is None or not bias.numel():
        return result, None
    if is_backward:
        return result, as_float(b).flatten(0, -2).sum(0).to(bias.dtype)
    return result + bias, None


def _write(out, result, accumulate):
    out.data.copy_(result.view(out.shape) + (out if accumulate else 0))


def generic_gemm(a, transpose_a, b, transpose_b, out, quantizer, dtype, bias, *more, **options):
    _, gelu, _, is_backward, _, _, accumulate, _ = more
    assert not gelu
    buffer, collective = options["comm_overlap"], options["comm_type"]
    if buffer and collective == CommOverlapType.AG:
        buffer.gather()
    result = options["alpha"] * _product(a, transpose_a, b, transpose_b)
    result, bias_gradient = _with_bias(result, b, bias, is_backward)
    if out is None:
        out = quantize(result.to(a.dtype if dtype is None else TORCH_TYPES[int(dtype)]), quantizer)
    else:
        _write(out, result, accumulate)
    if buffer and collective == CommOverlapType.RS:
        # In bulk, the buffer holds another GEMM's result.
        whole = buffer.whole if options["bulk_overlap"] else out
        buffer.reduce_scatter(whole, options["extra_output"])
    return out, bias_gradient, None, options["extra_output"]


def te_general_grouped_gemm(a, transpose_a, b, transpose_b, outs, dtype, counts, biases, *more):
    _, is_one_output, _, is_backward, _, _, accumulate, *_ = more
    outs = outs[0].flatten(0, -2).split(list(counts)) if is_one_output else outs
    for one_a, one_b, out, bias in zip(a, b, outs, biases, strict=True):
        result = _product(one_a, transpose_a, one_b, transpose_b)
        result, bias_gradient = _with_bias(result, one_b, bias, is_backward)
        _write(out, result, accumulate)
        if bias_gradient is not None:
            bias.copy_(bias_gradient)
    return biases
