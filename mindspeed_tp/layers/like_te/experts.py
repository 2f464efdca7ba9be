"""Grouped linears for Megatron's `TEGroupedMLP`."""

from __future__ import annotations

from typing import Any, ClassVar

import torch
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.utils import make_sharded_tensors_for_checkpoint
from torch import Tensor

from mindspeed_tp.layers.grouped import ShardedExperts
from mindspeed_tp.layers.like_te.linear import LikeMegatronsLinears, new_parameter
from mindspeed_tp.layers.linear import COLUMN_DIMS, ROW_DIMS
from mindspeed_tp.ops.gemm import expert_gemm


class _GroupedLinear(LikeMegatronsLinears, torch.nn.Module):
    """Stands in for TE's grouped linear, with equal shards. The dispatcher communicates."""

    split_dims: ClassVar[dict[str, int]]

    def __init__(
        self,
        num_gemms: int,
        input_size: int,
        output_size: int,
        *,
        config: TransformerConfig,
        bias: bool,
        skip_bias_add: bool,
        pg_collection: ProcessGroupCollection,
        **_: object,
    ) -> None:
        super().__init__()
        self.config, self.num_gemms, self._pg_collection = config, num_gemms, pg_collection
        self.use_bias, self.skip_bias_add = bias, skip_bias_add
        shape = [output_size, input_size]
        shape[self.split_dims["weight"]] //= pg_collection.expt_tp.size()
        for expert in range(num_gemms):
            self.register_parameter(f"weight{expert}", new_parameter(config, *shape))
            self.register_parameter(
                f"bias{expert}", new_parameter(config, shape[0]) if bias else None
            )
        for parameter in self.parameters():
            vars(parameter)["allreduce"] = config.expert_model_parallel_size == 1

    def _all(self, name: str) -> list[Tensor]:
        return [getattr(self, f"{name}{expert}") for expert in range(self.num_gemms)]

    def forward(self, x: Tensor, m_splits: list[int]) -> tuple[Tensor, list[Tensor] | None]:
        """Maps `[tokens, in]` to `[tokens, out]`. `m_splits` has each expert's token count."""
        fusion = self.config.gradient_accumulation_fusion
        output = expert_gemm(x, self._all("weight"), m_splits, fusion)
        if not self.use_bias:
            return output, None
        if self.skip_bias_add:
            return output, self._all("bias")
        runs = zip(output.split(m_splits), self._all("bias"), strict=True)
        return torch.cat([run + bias.to(run.dtype) for run, bias in runs]), None

    def sharded_state_dict(
        self, prefix: str = "", sharded_offsets: tuple = (), metadata: dict | None = None
    ) -> dict[str, Any]:
        """Stacks all experts in one tensor or, with `singleton_local_shards`, gives each a key."""
        groups, described = self._pg_collection, dict[str, Any]()
        for expert in range(self.num_gemms):
            number = groups.ep.rank() * self.num_gemms + expert
            stored_as, offsets = f"{number}.{prefix}", sharded_offsets
            if not (metadata or {}).get("singleton_local_shards"):
                axis = len(offsets), number, groups.ep.size() * self.num_gemms
                stored_as, offsets = prefix, (*offsets, axis)
            names = ("weight", "bias") if self.use_bias else ("weight",)
            state = {name: getattr(self, f"{name}{expert}") for name in names}
            one = make_sharded_tensors_for_checkpoint(
                state | {"_extra_state": None},
                stored_as,
                self.split_dims,
                offsets,
                tp_group=groups.expt_tp,
                dp_cp_group=groups.expt_dp,
            )
            described |= {f"{prefix}{name}{expert}": one[stored_as + name] for name in names}
            described[f"{prefix}_extra_state{expert or ''}"] = one[f"{stored_as}_extra_state"]
        return described


class ColumnParallelGroupedLinear(ShardedExperts, _GroupedLinear):
    split_dims, split_argument = COLUMN_DIMS, "output_size"


class RowParallelGroupedLinear(ShardedExperts, _GroupedLinear):
    split_dims, split_argument = ROW_DIMS, "input_size"
