"""The two tensor-parallel matrix products, with their collectives overlapped in backward."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from mindspeed_tp.backends.kernels import accumulate_weight_gradient
from mindspeed_tp.collectives.strategies import Pending, strategy_for
from mindspeed_tp.layout import Split


def column_product(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    group: ProcessGroup | None,
    rows: Split | None,
    into_main_grad: bool,
) -> Tensor:
    """`input @ weight.T + bias` for a shard of the output features.

    With `rows`, `input` is this rank's part of the sequence and is gathered first.
    With no `group`, nothing is communicated.
    """
    if dtype := _autocast_dtype(input):
        input, weight = input.to(dtype), weight.to(dtype)
        bias = None if bias is None else bias.to(dtype)
    return _ColumnProduct.apply(input, weight, bias, group, rows, into_main_grad)


def row_product(
    input: Tensor,
    weight: Tensor,
    group: ProcessGroup | None,
    rows: Split | None,
    into_main_grad: bool,
) -> Tensor:
    """`input @ weight.T` for a shard of the input features, summed over `group`.

    With `rows`, the result is this rank's part of the sequence.
    """
    if dtype := _autocast_dtype(input):
        input, weight = input.to(dtype), weight.to(dtype)
    return _RowProduct.apply(input, weight, group, rows, into_main_grad)


class _ColumnProduct(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        group: ProcessGroup | None,
        rows: Split | None,
        into_main_grad: bool,
    ) -> Tensor:
        whole = _gather(input, group, rows).wait()
        input_needs_grad, weight_needs_grad = ctx.needs_input_grad[:2]
        # A second gather saves memory, and is free only behind the input gradient's product.
        ctx.rows_of_saved = rows if input_needs_grad else None
        saved = input if input_needs_grad else whole
        ctx.save_for_backward(saved if weight_needs_grad else None, weight)
        ctx.group, ctx.rows = group, rows
        ctx.accumulator = _accumulator(weight, into_main_grad)
        return _product(whole, weight.t(), bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        saved, weight = ctx.saved_tensors
        input_needs_grad, weight_needs_grad, bias_needs_grad = ctx.needs_input_grad[:3]
        gradient = gradient.contiguous()
        whole = _gather(saved, ctx.group, ctx.rows_of_saved) if weight_needs_grad else None
        summed = _sum_product(gradient, weight, ctx.group, ctx.rows) if input_needs_grad else None
        weight_grad = _weight_gradient(gradient, whole.wait(), ctx.accumulator) if whole else None
        bias_grad = _matrix(gradient).sum(0) if bias_needs_grad else None
        return summed.wait() if summed else None, weight_grad, bias_grad, None, None, None


class _RowProduct(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor,
        group: ProcessGroup | None,
        rows: Split | None,
        into_main_grad: bool,
    ) -> Tensor:
        ctx.save_for_backward(input if ctx.needs_input_grad[1] else None, weight)
        ctx.group, ctx.rows = group, rows
        ctx.accumulator = _accumulator(weight, into_main_grad)
        return _sum_product(input, weight.t(), group, rows).wait()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        input, weight = ctx.saved_tensors
        input_needs_grad, weight_needs_grad = ctx.needs_input_grad[:2]
        gradient = _gather(gradient, ctx.group, ctx.rows).wait().contiguous()
        return (
            _product(gradient, weight) if input_needs_grad else None,
            _weight_gradient(gradient, input, ctx.accumulator) if weight_needs_grad else None,
            None,
            None,
            None,
        )


def _autocast_dtype(input: Tensor) -> torch.dtype | None:
    # Autocast skips products that write into a buffer, so the operands are cast beforehand.
    device = input.device.type
    if input.dtype != torch.float64 and torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    return None


def _matrix(tensor: Tensor) -> Tensor:
    return tensor[None] if tensor.dim() == 1 else tensor.flatten(0, -2)


def _product(
    left: Tensor, right: Tensor, bias: Tensor | None = None, spare_rows: int = 0
) -> Tensor:
    """`left @ right + bias` in a new tensor, with `spare_rows` unwritten rows at its end."""
    shape = [*left.shape[:-1], right.size(1)]
    shape[0] += spare_rows
    result = left.new_empty(shape)
    out = _matrix(result[: len(result) - spare_rows])
    if bias is None:
        torch.mm(_matrix(left), right, out=out)
    else:
        torch.addmm(bias, _matrix(left), right, out=out)
    return result


def _gather(local: Tensor, group: ProcessGroup | None, rows: Split | None) -> Pending:
    if group is None or rows is None:
        return Pending([], lambda: local)
    return strategy_for(group, local).gather(local, rows, group)


def _sum_product(
    left: Tensor, right: Tensor, group: ProcessGroup | None, rows: Split | None
) -> Pending:
    """Starts summing `left @ right` over the group: for all, or each rank for its `rows`."""
    if group is None or rows is None:
        term = _product(left, right)
        works = [] if group is None else [dist.all_reduce(term, group=group, async_op=True)]
        return Pending(works, lambda: term)
    strategy = strategy_for(group, left)
    term = _product(left, right, spare_rows=strategy.buffer_rows(rows) - rows.total)
    return strategy.reduce_scatter(term, rows, group)


def _accumulator(weight: Tensor, into_main_grad: bool) -> Tensor | None:
    """The parameter itself: a saved tensor may come back without Megatron's attributes."""
    return weight if into_main_grad and hasattr(weight, "main_grad") else None


def _weight_gradient(gradient: Tensor, input: Tensor, accumulator: Any) -> Tensor | None:
    gradient, input = _matrix(gradient), _matrix(input)
    if accumulator is None:
        return gradient.t() @ input
    accumulate_weight_gradient(accumulator.main_grad, gradient, input)
    if not hasattr(accumulator, "grad_added_to_main_grad"):
        return None
    # Megatron's DDP hook waits for a gradient. It reads it only for a weight with a second use.
    accumulator.grad_added_to_main_grad = True
    if getattr(accumulator, "zero_out_wgrad", False):
        return torch.zeros_like(accumulator)
    return torch.empty_like(accumulator)
