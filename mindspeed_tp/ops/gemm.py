"""The linear layers' GEMMs and their collectives, as autograd functions."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from mindspeed_tp.backends.kernels.gemm import (
    accumulate_weight_gradient,
    grouped_gemm,
    grouped_weight_gradients,
)
from mindspeed_tp.collectives.double_backward import no_double_backward
from mindspeed_tp.collectives.kv_exchange import KVExchange
from mindspeed_tp.collectives.transfers import Pending
from mindspeed_tp.layout import Split
from mindspeed_tp.ops.logits import spare_logit
from mindspeed_tp.ops.overlap import gather_and_multiply, matrix, multiply_and_sum, start_gather


class Deferral(NamedTuple):
    """Where to leave the functions that add a weight's gradient to its `main_grad` later."""

    pending: list
    #: How many may wait, or 0 for any number.
    limit: int

    @property
    def has_room(self) -> bool:
        return not self.limit or len(self.pending) < self.limit


def column_gemm(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    group: ProcessGroup | None,
    rows: Split | None,
    into_main_grad: bool,
    exchange: KVExchange | None = None,
    spare: int = 0,
    deferral: Deferral | None = None,
) -> Tensor:
    """Computes `input @ weight.T + bias` for a shard of the output features.

    `[sequence, batch, in] @ [own out, in].T` gives `[sequence, batch, own out + spare]`, where the
    `spare` columns pad logits. With `rows`, `input` is this rank's part of the sequence and is
    gathered first. With no `group`, nothing is communicated.
    """
    if dtype := autocast_dtype(input):
        input, weight = input.to(dtype), weight.to(dtype)
        bias = None if bias is None else bias.to(dtype)
    options = into_main_grad, exchange, spare, deferral
    return _ColumnGemm.apply(input, weight, bias, group, rows, *options)


def row_gemm(
    input: Tensor,
    weight: Tensor,
    group: ProcessGroup | None,
    rows: Split | None,
    into_main_grad: bool,
) -> Tensor:
    """Computes `input @ weight.T` for a shard of the input features, summed over `group`.

    `[sequence, batch, own in] @ [out, own in].T` gives `[sequence, batch, out]`. With `rows`, the
    result is this rank's part of the sequence.
    """
    if dtype := autocast_dtype(input):
        input, weight = input.to(dtype), weight.to(dtype)
    return _RowGemm.apply(input, weight, group, rows, into_main_grad)


def expert_gemm(
    input: Tensor, weights: list[Tensor], counts: list[int], into_main_grad: bool
) -> Tensor:
    """Multiplies each expert's `counts[i]` tokens by its weight, with no communication.

    `[tokens, in] @ [out, in].T` gives `[tokens, out]`.
    """
    if dtype := autocast_dtype(input):
        input, weights = input.to(dtype), [weight.to(dtype) for weight in weights]
    return _ExpertGemm.apply(input.contiguous(), counts, into_main_grad, *weights)


class _ColumnGemm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        group: ProcessGroup | None,
        rows: Split | None,
        into_main_grad: bool,
        exchange: KVExchange | None,
        spare: int,
        deferral: Deferral | None,
    ) -> Tensor:
        input_needs_grad, weight_needs_grad = ctx.needs_input_grad[:2]
        # Gathering again in backward saves memory, but only the input gradient's GEMM hides it.
        keep = weight_needs_grad and not input_needs_grad
        whole, output = gather_and_multiply(
            input, weight.t(), bias, group, rows, exchange, keep, spare
        )
        if spare:
            output[..., len(weight) :].fill_(spare_logit(output.dtype))
        saved, ctx.rows_of_saved = (whole, None) if keep else (input, rows)
        ctx.save_for_backward(saved if weight_needs_grad else None, weight)
        ctx.group, ctx.rows, ctx.exchange, ctx.deferral = group, rows, exchange, deferral
        ctx.accumulator = _accumulator(weight, into_main_grad)
        return output

    @staticmethod
    @no_double_backward
    def backward(ctx: Any, tensors: tuple, gradient: Tensor) -> tuple[Tensor | None, ...]:
        saved, weight = tensors
        input_needs_grad, weight_needs_grad, bias_needs_grad = ctx.needs_input_grad[:3]
        gradient = gradient.contiguous()
        if gradient.size(-1) > len(weight):
            gradient = gradient[..., : len(weight)]
        gather = partial(start_gather, saved, ctx.group, ctx.rows_of_saved)
        whole, weight_grad, accumulator = None, None, ctx.accumulator
        if weight_needs_grad and accumulator is not None and ctx.deferral and ctx.deferral.has_room:
            ctx.deferral.pending.append(partial(_add_later, gradient, gather, accumulator))
            weight_grad = _after_accumulating(accumulator)
        elif weight_needs_grad:
            whole = gather()
        summed = None
        if input_needs_grad:
            summed = multiply_and_sum(gradient, weight, ctx.group, ctx.rows, ctx.exchange)
        elif ctx.exchange:
            ctx.exchange.add_returned_gradient(gradient)
        if whole:
            weight_grad = _weight_gradient(gradient, whole.wait(), accumulator)
        bias_grad = matrix(gradient).sum(0) if bias_needs_grad else None
        return summed.wait() if summed else None, weight_grad, bias_grad, *(None,) * 6


class _RowGemm(torch.autograd.Function):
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
        return multiply_and_sum(input, weight.t(), group, rows).wait()

    @staticmethod
    @no_double_backward
    def backward(ctx: Any, tensors: tuple, gradient: Tensor) -> tuple[Tensor | None, ...]:
        input, weight = tensors
        input_needs_grad, weight_needs_grad = ctx.needs_input_grad[:2]
        gradient, input_grad, weight_grad = gradient.contiguous(), None, None
        if input_needs_grad:
            gradient, input_grad = gather_and_multiply(gradient, weight, None, ctx.group, ctx.rows)
        else:
            gradient = start_gather(gradient, ctx.group, ctx.rows).wait()
        if weight_needs_grad:
            weight_grad = _weight_gradient(gradient, input, ctx.accumulator)
        return input_grad, weight_grad, None, None, None


class _ExpertGemm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, input: Tensor, counts: list[int], into_main_grad: bool, *weights: Tensor
    ) -> Tensor:
        ctx.save_for_backward(input if any(ctx.needs_input_grad[3:]) else None, *weights)
        ctx.counts = counts
        ctx.accumulators = [_accumulator(weight, into_main_grad) for weight in weights]
        return grouped_gemm(input, [weight.t() for weight in weights], counts)

    @staticmethod
    @no_double_backward
    def backward(ctx: Any, tensors: tuple, gradient: Tensor) -> tuple[Tensor | None, ...]:
        input, *weights = tensors
        gradient, input_grad = gradient.contiguous(), None
        if ctx.needs_input_grad[0]:
            input_grad = grouped_gemm(gradient, weights, ctx.counts)
        weight_grads: list[Tensor | None] = [None] * len(weights)
        if input is None:
            return input_grad, None, None, *weight_grads
        # The grouped kernel accumulates, so it is used only with gradient accumulation fusion.
        fused = all(each is not None and each.requires_grad for each in ctx.accumulators)
        if fused and (sums := grouped_weight_gradients(gradient, input, ctx.counts)) is not None:
            torch._foreach_add_([each.main_grad for each in ctx.accumulators], sums.unbind())
            return input_grad, None, None, *map(_after_accumulating, ctx.accumulators)
        runs = zip(gradient.split(ctx.counts), input.split(ctx.counts), strict=True)
        for expert, run in enumerate(runs):
            if ctx.needs_input_grad[3 + expert]:
                weight_grads[expert] = _weight_gradient(*run, ctx.accumulators[expert])
        return input_grad, None, None, *weight_grads


def autocast_dtype(input: Tensor) -> torch.dtype | None:
    # Autocast skips GEMMs that write into a buffer, so the operands are cast beforehand.
    device = input.device.type
    if input.dtype != torch.float64 and torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    return None


def _accumulator(weight: Tensor, into_main_grad: bool) -> Tensor | None:
    """Returns `weight` if it accumulates into `main_grad`. A saved tensor may lose that field."""
    return weight if into_main_grad and hasattr(weight, "main_grad") else None


def _weight_gradient(gradient: Tensor, input: Tensor, accumulator: Any) -> Tensor | None:
    gradient, input = matrix(gradient), matrix(input)  # [tokens, out] and [tokens, in]
    if accumulator is None:
        return gradient.t() @ input
    accumulate_weight_gradient(accumulator.main_grad, gradient, input)
    return _after_accumulating(accumulator)


@torch.no_grad()
def _add_later(gradient: Tensor, gather: Callable[[], Pending], accumulator: Any) -> None:
    accumulate_weight_gradient(accumulator.main_grad, matrix(gradient), matrix(gather().wait()))


def _after_accumulating(accumulator: Any) -> Tensor | None:
    """Returns the dummy gradient that autograd gets once the real one is in `main_grad`."""
    if not hasattr(accumulator, "grad_added_to_main_grad"):
        return None
    # Megatron's DDP hook waits for a gradient. It reads it only for a weight with a second use.
    accumulator.grad_added_to_main_grad = True
    if getattr(accumulator, "zero_out_wgrad", False):
        return torch.zeros_like(accumulator)
    return torch.empty_like(accumulator)
