"""Column- and row-parallel linear layers for any number of features and tokens."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from megatron.core import ModelParallelConfig
from megatron.core.tensor_parallel import layers
from megatron.core.tensor_parallel.layers import ColumnParallelLinear, RowParallelLinear
from torch import Tensor
from torch.distributed import ProcessGroup

from mindspeed_tp.collectives import functions, sequence
from mindspeed_tp.collectives.kv_exchange import KVExchange
from mindspeed_tp.collectives.sizes import cuts_of, note_features
from mindspeed_tp.layers.sharded import (
    InitMethod,
    ShardedLayer,
    tp_group_or_default,
    unless_patched,
)
from mindspeed_tp.layout import Partition, refusals
from mindspeed_tp.layout.reasons import Reasons
from mindspeed_tp.ops.gemm import column_gemm, row_gemm
from mindspeed_tp.ops.user_code import is_users, is_watched


def gemm_is_patched(forward_impl: Callable[..., Any]) -> bool:
    """Whether a user's code is in a linear layer's `_forward_impl`, or in what that calls."""
    node = layers.LinearWithGradAccumulationAndAsyncCommunication
    under = (
        layers.linear_with_grad_accumulation_and_async_allreduce,
        layers.linear_with_frozen_weight,
    )
    return any(map(is_users, (forward_impl, *under, node.forward, node.backward)))


COLUMN_DIMS, ROW_DIMS = {"weight": 0, "bias": 0}, {"weight": 1}


class ShardedLinear(ShardedLayer):
    """Takes Megatron's arguments, and an optional `partition` of the split features."""

    split_size: ClassVar[str]

    def __init__(
        self,
        input_size: int,
        output_size: int,
        *,
        resize: Callable[[int], Partition] | None = None,
        **options: Any,
    ) -> None:
        """With `resize`, the split size is a stand-in, from which that makes the true partition."""
        sizes = {"input_size": input_size, "output_size": output_size}
        if resize:
            options["partition"] = resize(sizes[self.split_size])
            sizes[self.split_size] = options["partition"].split.total
        super().__init__(*sizes.values(), **options)

    def construct(
        self,
        allocate: Callable[..., None],
        input_size: int,
        output_size: int,
        *,
        config: ModelParallelConfig,
        init_method: InitMethod,
        keep_master_weight_for_test: bool = False,
        tp_group: ProcessGroup | None = None,
        partition: Partition | None = None,
        **options: Any,
    ) -> None:
        group = tp_group_or_default(tp_group, options.get("is_expert", False))
        sizes = {"input_size": input_size, "output_size": output_size}
        stride = options.get("stride", 1)
        partition = self._choose_partition(partition, sizes[self.split_size], stride, group)
        virtual_size = partition.split.sizes[group.rank()] * group.size()
        options |= sizes | {self.split_size: virtual_size}
        options.update(init_method=init_method, tp_group=group)
        options.update(config=self._allocation_config(config, partition))
        allocate(**options)
        if hasattr(self, "input_size"):  # PEFT would prefer it to the `in_features` of TE's.
            self.input_size, self.output_size = input_size, output_size
        self.is_expert = options.get("is_expert", False)
        self.gradient_accumulation_fusion = config.gradient_accumulation_fusion
        whole = self._adopt_shard(config, partition, init_method, stride)
        self.master_weight = whole if keep_master_weight_for_test else None


class _UnalignedLinear(ShardedLinear):
    """On our own products."""

    explicit_expert_comm: bool

    @property
    def _peers(self) -> ProcessGroup | None:
        """The group to communicate in. An expert's dispatcher does that for it."""
        alone = self.tp_group.size() == 1 or self.explicit_expert_comm
        return None if alone else self.tp_group

    def is_patched(self) -> bool:
        multiply = vars(self).get("_forward_impl") or super()._forward_impl  # type: ignore[misc]
        return super().is_patched() or gemm_is_patched(multiply)

    def _forward_impl(self, input: Tensor, weight: Tensor, **options: Any) -> Tensor:
        """Reached only through Megatron's own `forward`."""
        options["gradient_accumulation_fusion"] &= layers._grad_accum_fusion_available
        note_features(self.partition.split, self.tp_group)
        multiply = super()._forward_impl  # type: ignore[misc]
        if not options["sequence_parallel"] or self._peers is None:
            return multiply(input, weight, **options)
        with sequence.recorded(sequence.split_of_local(input, self._peers)):
            return multiply(input, weight, **options)


class UnalignedColumnParallelLinear(_UnalignedLinear, ColumnParallelLinear):
    """Megatron's `ColumnParallelLinear`, for output features and sequences of any size."""

    sharded_dims, split_size = COLUMN_DIMS, "output_size"

    def _mark_shard(self, config: ModelParallelConfig, partition: Partition, stride: int) -> None:
        super()._mark_shard(config, partition, stride)
        self.output_size_per_partition = partition.split.sizes[self.tp_group.rank()]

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
            raise refusals.refusal("logit_dtype", Reasons.of_shards(self.partition.split))

        group, rows = self._peers, None
        if group is not None and self.sequence_parallel:
            rows = sequence.split_of_local(input_, group)
        elif self.disable_grad_reduce:
            group = None
        bias = None if self.skip_bias_add else self.bias
        gather = self.gather_output if runtime_gather_output is None else runtime_gather_output
        fusion, spare = self.gradient_accumulation_fusion, 0 if gather else self._spare_columns()
        output = column_gemm(input_, weight, bias, group, rows, fusion, kv_exchange, spare)
        if gather:
            output = self.gather_tensor_parallel_output(output)
        return output, self.bias if self.skip_bias_add else None

    def _spare_columns(self) -> int:
        """A model's logits get theirs in the product, unless a user's code might change them."""
        spare = getattr(self, "logits_width", 0) - self.output_size_per_partition
        return spare if spare > 0 and not is_watched(self, UnalignedColumnParallelLinear) else 0

    def gather_tensor_parallel_output(
        self, output_parallel: Tensor, barrier_before: bool = False
    ) -> Tensor:
        if self.tp_group.size() == 1:
            return output_parallel
        self._require_consecutive("gather_output")
        cuts_of(self.tp_group).record_gather(
            getattr(self, "logits_width", output_parallel.size(-1))
        )
        return functions.gather(output_parallel, self.partition.split, self.tp_group, dim=-1)

    def _checked_weight(self, supplied: Tensor | None) -> Tensor:
        weight = self.weight if supplied is None else supplied
        expected = (self.output_size_per_partition, self.input_size)
        if weight is None or weight.shape != expected:
            found = "none" if weight is None else tuple(weight.shape)
            raise RuntimeError(f"This rank's weight must have shape {expected}, but got {found}.")
        return weight


class UnalignedRowParallelLinear(_UnalignedLinear, RowParallelLinear):
    """Megatron's `RowParallelLinear`, for input features and sequences of any size."""

    sharded_dims, split_size = ROW_DIMS, "input_size"

    @unless_patched
    def forward(self, input_: Tensor) -> tuple[Tensor, Tensor | None]:
        """Returns the output and, with `skip_bias_add`, the bias that is still to be added."""
        if not self.input_is_parallel:
            self._require_consecutive("input_is_parallel=False")
            input_ = functions.scatter(input_, self.partition.split, self.tp_group, dim=-1)

        group, rows = self._peers, None
        if group is not None and self.sequence_parallel:
            rows = sequence.split_to_return(len(input_), group)
        output = row_gemm(input_, self.weight, group, rows, self.gradient_accumulation_fusion)

        if self.skip_bias_add or self.bias is None:
            return output, self.bias
        return output + self.bias, None
