"""Builds Transformer Engine's (TE's) layers on uneven shards, and pads uneven rows for them."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from math import prod
from typing import Any, cast

from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.torch_norm import WrappedTorchNorm
from torch import Tensor
from torch.nn import Module

from mindspeed_tp.collectives import forward_context, sequence
from mindspeed_tp.layers import parameters
from mindspeed_tp.layers.like_te.linear import ReplicatedLinear
from mindspeed_tp.layers.linear import COLUMN_DIMS, ROW_DIMS
from mindspeed_tp.layers.sharded import ShardedLayer
from mindspeed_tp.layout import Split, fp8, refusals
from mindspeed_tp.layout.reasons import Reasons
from mindspeed_tp.ops.padding import Padding, with_last_row_repeated, with_rows
from mindspeed_tp_patches.engine import Call, patch, temporary
from mindspeed_tp_patches.policy import decisions, specs
from mindspeed_tp_patches.shards.linears import DIVIDES, build_layer
from mindspeed_tp_patches.shards.recomputation import AND_PARAMETERS, recomputable

TE = "megatron.core.extensions.transformer_engine"
EQUAL_ROWS = "Its collectives need equally many rows on all ranks, and FP8 a multiple of its unit."


@patch(f"{TE}:TERowParallelLinear.__init__", with_te=True, reason=DIVIDES)
@patch(f"{TE}:TELayerNormColumnParallelLinear.__init__", with_te=True, reason=DIVIDES)
@patch(f"{TE}:TEColumnParallelLinear.__init__", with_te=True, reason=DIVIDES)
def build_linear(call: Call, module: Any, config: Any, tp_comm_buffer_name: str | None) -> None:
    keeps_te = type(module) is not call.target.owner or not _own_layers_are_forced()
    unaligned = specs.counterpart(cast(type, call.target.owner), keeps_te)
    # Megatron 0.16 names no buffer for MTP's projection, and then fails for the lack of one.
    overlaps = config.tp_comm_overlap and tp_comm_buffer_name is not None
    with nullcontext() if overlaps else temporary.attributes(config, tp_comm_overlap=False):
        build_layer(call, module, unaligned, build_stock=lambda call, _: call())


@patch(
    f"{TE}:TELinear.__init__",
    with_te=True,
    reason="On 0.16 it marks a replicated weight as split, and the gradient norm counts each copy.",
)
def build_replicated(call: Call, module: Module, parallel_mode: str | None, bias: bool) -> None:
    if parallel_mode != "duplicated":
        return call()
    if type(module) is call.target.owner and not bias and _own_layers_are_forced():
        module.__class__ = ReplicatedLinear
        return ReplicatedLinear.__init__(cast(Any, module), *call.args[1:], **call.kwargs)
    call()
    for parameter in module.parameters():
        vars(parameter)["tensor_model_parallel"] = False
    return None


@patch(
    f"{TE}:TEGroupedLinear.__init__",
    with_te=True,
    part="MoE",
    reason="Its weights do not say along which dimension they are split.",
)
def build_grouped(call: Call, module: Any, num_gemms: int, parallel_mode: str | None) -> None:
    call()
    one = {"column": COLUMN_DIMS, "row": ROW_DIMS}.get(parallel_mode or "", {})
    dims = {f"{name}{expert}": dim for expert in range(num_gemms) for name, dim in one.items()}
    size = module.out_features if parallel_mode == "column" else module.in_features
    if module._tp_group is not None:
        parameters.register_stock(module, dims, module._tp_group, size)


def _own_layers_are_forced() -> bool:
    decision = decisions.construction.get().decision
    return decision is not None and not decision.keeps_te


@patch(f"{TE}:TELayerNormColumnParallelLinear.forward", with_te=True, reason=EQUAL_ROWS)
@patch(f"{TE}:TELinear.forward", with_te=True, reason=EQUAL_ROWS)
def pad_rows(call: Call, linear: Any, x: Tensor) -> tuple:
    """Pads each rank's rows of `x` to one size, and unpads the output."""
    from transformer_engine.pytorch.fp8 import FP8GlobalStateManager

    mode = linear.parallel_mode if linear.sequence_parallel else None
    context, in_fp8 = forward_context.current(), FP8GlobalStateManager.is_fp8_enabled()
    split = context.sequence
    is_even = (
        split and split.even and x.size(0) == (split.total if mode == "row" else split.largest)
    )
    if not in_fp8 and (mode is None or is_even):
        return call()
    if in_fp8 and context.unpadded:
        _overwrite_spare_rows(x, context.unpadded.total if mode == "row" else context.own_tokens)
    padding = _padding_for(linear, mode, x, in_fp8)
    if padding.is_empty:
        return call()
    if linear.config.tp_comm_overlap:  # Its buffers are made for one size.
        refusals.check_config(
            linear.config, Reasons.of_sequence(padding.split.total, linear.tp_size)
        )
    if mode == "row":
        output, bias = call(x=padding.spread(x))
        return output[: padding.split.sizes[linear.tp_group.rank()]], bias
    # A norm would turn a row of zeros into its bias, which could raise an FP8 scale's maximum.
    result = call(x=with_last_row_repeated(x, padding.size) if in_fp8 else padding.pad(x))
    if not getattr(linear, "return_layernorm_output", False):
        return padding.compact(result[0]), result[1]
    # LoRA asks for the norm's output too: (output, bias, normed) or ((output, normed), None).
    output, bias, normed = result if len(result) == 3 else (result[0][0], None, result[0][1])
    output = padding.compact(output)
    normed = normed[: len(x)] if len(normed) == padding.size else padding.compact(normed)
    return (output, bias, normed) if len(result) == 3 else ((output, normed), None)


def _overwrite_spare_rows(x: Tensor, tokens: int) -> None:
    """Copies the last token into a block's spare rows, so that they change no FP8 scale.

    Autograd need not know, since their gradient is zero.
    """
    if tokens < len(x):
        x.data[tokens:] = x.data[tokens - 1]


def _padding_for(linear: Any, mode: str | None, x: Tensor, in_fp8: bool) -> Padding:
    split, group = Split((len(x),)), linear.tp_group
    if mode == "row":
        split = sequence.split_to_return(len(x), group)
    elif mode == "column" and isinstance(linear, ShardedLayer):
        split = sequence.split_of_local(x, group)
    elif mode == "column":
        split = sequence.uneven_split_of_local(x, group) or Split((len(x),) * group.size())
    if not in_fp8:
        return Padding(split, split.largest)
    units = fp8.units_of(linear.config) or fp8.PER_TENSOR
    if linear.config.tp_comm_overlap:  # Its own gather takes any number of blocks.
        units = units._replace(block=1)
    return Padding(split, fp8.padded_rows(split.largest, prod(x.shape[1:-1]), split.ranks, units))


@patch(f"{TE}:TENorm.__new__", with_te=True, reason="Its kernels reject a rank with no token.")
def build_norm(call: Call, config: TransformerConfig, hidden_size: int, eps: float) -> Module:
    if _own_layers_are_forced():
        return WrappedTorchNorm(config=config, hidden_size=hidden_size, eps=eps)
    norm = call()
    if config.sequence_parallel and not getattr(norm, "returns_residual", False):
        norm.forward = partial(_norm_of_any_rows, norm)
    return norm


def _norm_of_any_rows(norm: Module, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if len(x):
        return type(norm).forward(norm, x, *args, **kwargs)
    return type(norm).forward(norm, with_rows(x, 1), *args, **kwargs)[:0].clone()


@patch(f"{TE}:te_checkpoint", with_te=True, reason=AND_PARAMETERS)
def checkpoint(call: Call, forward_func: Callable[..., object]) -> object:
    return call(forward_func=recomputable(forward_func))
