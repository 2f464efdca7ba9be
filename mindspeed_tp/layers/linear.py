"""Column- and row-parallel linear layers for any number of features and tokens."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from megatron.core.tensor_parallel import layers
from megatron.core.tensor_parallel.layers import ColumnParallelLinear, RowParallelLinear
from torch import Tensor
from torch.distributed import ProcessGroup

from mindspeed_tp.collectives import functions, sequence
from mindspeed_tp.collectives.history import record_features, registry_of
from mindspeed_tp.collectives.kv_exchange import KVExchange
from mindspeed_tp.environment import warn_without_repeating
from mindspeed_tp.errors import UnsupportedError
from mindspeed_tp.layers.initialization import InitMethod
from mindspeed_tp.layers.shard_spec import ShardSpec
from mindspeed_tp.layers.sharded import ShardedLayer, unless_patched
from mindspeed_tp.layers.state import state_of
from mindspeed_tp.layout import refusals
from mindspeed_tp.layout.reasons import Reasons
from mindspeed_tp.ops.gemm import Deferral, column_gemm, row_gemm
from mindspeed_tp.ops.user_code import is_user_code, runs_user_code


def gemm_is_patched(forward_impl: Callable[..., Any]) -> bool:
    """Whether a user has patched a linear layer's `_forward_impl`, or a function that it calls."""
    node = layers.LinearWithGradAccumulationAndAsyncCommunication
    trained = layers.linear_with_grad_accumulation_and_async_allreduce
    called = trained, layers.linear_with_frozen_weight, node.forward, node.backward
    return any(map(is_user_code, (forward_impl, *called)))


def _deferral_of(layer: ColumnParallelLinear) -> Deferral | None:
    """Returns where an output layer defers its weight's gradient to, if it does."""
    config = layer.config
    if layer.grad_output_buffer is None or config.finalize_model_grads_func is None:
        return None
    if config.no_sync_func is not None:
        warn_without_repeating(
            "mindspeed-tp does not defer the output layer's gradient, which changes only the "
            "speed: overlap_grad_reduce would reduce it before it is complete."
        )
        return None
    return Deferral(layer.grad_output_buffer, config.wgrad_deferral_limit)


COLUMN_DIMS, ROW_DIMS = {"weight": 0, "bias": 0}, {"weight": 1}


class ShardedLinear(ShardedLayer):
    """The base of the unaligned linears, both ours and the subclasses of TE's."""

    size_arguments = "input_size", "output_size"

    def _finish(self, init_method: InitMethod, options: dict[str, Any]) -> None:
        self.is_expert, self.master_weight = options.get("is_expert", False), None
        self.gradient_accumulation_fusion = self.config.gradient_accumulation_fusion
        super()._finish(init_method, options)


class _UnalignedLinear(ShardedLinear):
    """The base of the linears that run our own GEMMs and collectives."""

    explicit_expert_comm: bool
    #: Offloading sets this on TE's linears, which would otherwise save a quantized copy.
    save_original_input = True

    @property
    def _peers(self) -> ProcessGroup | None:
        """The group to communicate in. None on one rank, or if an MoE dispatcher communicates."""
        alone = self.tp_group.size() == 1 or self.explicit_expert_comm
        return None if alone else self.tp_group

    def is_patched(self) -> bool:
        multiply = vars(self).get("_forward_impl") or super()._forward_impl  # type: ignore[misc]
        return super().is_patched() or gemm_is_patched(multiply)

    def backward_dw(self) -> None:
        """A schedule calls this for TE's delayed weight gradients. Ours are never delayed."""

    def _require_consecutive(self, option: str) -> None:
        if not self.shard_spec.is_consecutive:
            raise UnsupportedError(
                f"{option} needs each rank's features to be consecutive, but this layer's are "
                "interleaved (stride > 1). Build it with stride=1."
            )

    def _forward_impl(self, input: Tensor, weight: Tensor, **options: Any) -> Tensor:
        """Runs stock's GEMM. It is called only when a user's patch makes stock's `forward` run."""
        options["gradient_accumulation_fusion"] &= layers._grad_accum_fusion_available
        record_features(self.shard_spec.split, self.tp_group)
        multiply = super()._forward_impl  # type: ignore[misc]
        if not options["sequence_parallel"] or self._peers is None:
            return multiply(input, weight, **options)
        with sequence.recorded(sequence.split_of_local(input, self._peers)):
            return multiply(input, weight, **options)


class UnalignedColumnParallelLinear(_UnalignedLinear, ColumnParallelLinear):
    """Megatron's `ColumnParallelLinear`, for output features and sequences of any size.

    Rank `r` computes `Y_r = X W_r^T + b_r`, where `W_r` is `[own outputs, input_size]`. It maps
    `[sequence, batch, input_size]` to `[sequence, batch, own outputs]`. Under sequence parallelism
    the input has only this rank's tokens, and is all-gathered first.
    """

    split_dims, split_argument = COLUMN_DIMS, "output_size"

    def _set_spec(self, spec: ShardSpec) -> None:
        super()._set_spec(spec)
        self.output_size_per_partition = spec.own_size

    @unless_patched
    def forward(
        self,
        input_: Tensor,
        weight: Tensor | None = None,
        runtime_gather_output: bool | None = None,
        output_dtype: torch.dtype | None = None,
        *,
        kv_exchange: KVExchange | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """Returns the output and, with `skip_bias_add`, the bias that is still to be added."""
        weight = self._checked_weight(weight)
        if (output_dtype or getattr(self, "output_dtype", None)) not in (None, input_.dtype):
            raise refusals.refusal("logit_dtype", Reasons.of_shards(self.shard_spec.split))

        group, rows = self._peers, None
        if group is not None and self.sequence_parallel:
            rows = sequence.split_of_local(input_, group)
        elif self.disable_grad_reduce:
            group = None
        bias = None if self.skip_bias_add else self.bias
        gather = self.gather_output if runtime_gather_output is None else runtime_gather_output
        fusion, spare = self.gradient_accumulation_fusion, 0 if gather else self._spare_columns()
        options = fusion, kv_exchange, spare, _deferral_of(self)
        output = column_gemm(input_, weight, bias, group, rows, *options)
        if gather:
            output = self.gather_tensor_parallel_output(output)
        return output, self.bias if self.skip_bias_add else None

    def _spare_columns(self) -> int:
        """Returns how many columns of padding the GEMM adds to logits: none if a hook sees them."""
        spare = (state_of(self).logits_width or 0) - self.output_size_per_partition
        return spare if spare > 0 and not runs_user_code(self, UnalignedColumnParallelLinear) else 0

    def gather_tensor_parallel_output(
        self, output_parallel: Tensor, barrier_before: bool = False
    ) -> Tensor:
        if self.tp_group.size() == 1:
            return output_parallel
        self._require_consecutive("gather_output")
        width = state_of(self).logits_width or output_parallel.size(-1)
        registry_of(self.tp_group).record_gather(width)
        return functions.gather(output_parallel, self.shard_spec.split, self.tp_group, dim=-1)

    def _checked_weight(self, supplied: Tensor | None) -> Tensor:
        weight = self.weight if supplied is None else supplied
        expected = (self.output_size_per_partition, self.input_size)
        if weight is None or weight.shape != expected:
            found = "none" if weight is None else tuple(weight.shape)
            raise RuntimeError(f"This rank's weight must have shape {expected}, but got {found}.")
        return weight


class UnalignedRowParallelLinear(_UnalignedLinear, RowParallelLinear):
    """Megatron's `RowParallelLinear`, for input features and sequences of any size.

    It computes `Y = sum_r(X_r W_r^T) + b`, where `W_r` is `[output_size, own inputs]`. It maps
    `[sequence, batch, own inputs]` to `[sequence, batch, output_size]`. Under sequence parallelism
    the sum is a reduce-scatter, and the output has only this rank's tokens.
    """

    split_dims, split_argument = ROW_DIMS, "input_size"

    @unless_patched
    def forward(self, input_: Tensor) -> tuple[Tensor, Tensor | None]:
        """Returns the output and, with `skip_bias_add`, the bias that is still to be added."""
        if not self.input_is_parallel:
            self._require_consecutive("input_is_parallel=False")
            input_ = functions.scatter(input_, self.shard_spec.split, self.tp_group, dim=-1)

        group, rows = self._peers, None
        if group is not None and self.sequence_parallel:
            rows = sequence.split_to_return(len(input_), group)
        output = row_gemm(input_, self.weight, group, rows, self.gradient_accumulation_fusion)

        if self.skip_bias_add or self.bias is None:
            return output, self.bias
        return output + self.bias, None
