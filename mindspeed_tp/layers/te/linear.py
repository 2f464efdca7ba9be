"""TE's linears. Its collectives carry whole hidden vectors, and so never see a shard's width."""

from __future__ import annotations

from megatron.core import ModelParallelConfig
from megatron.core.extensions import transformer_engine as stock
from torch.distributed import ProcessGroup

from mindspeed_tp.layers.grouped import ShardedExperts
from mindspeed_tp.layers.linear import COLUMN_DIMS, ROW_DIMS, ShardedLinear
from mindspeed_tp.layers.sharded import config_with
from mindspeed_tp.layout import Partition


class _UnalignedTELinear(ShardedLinear):
    _tp_group: ProcessGroup

    @property
    def shard_group(self) -> ProcessGroup:
        """In an expert, TE's `tp_group` is None."""
        return self._tp_group

    @staticmethod
    def _allocation_config(
        config: ModelParallelConfig, partition: Partition
    ) -> ModelParallelConfig:
        checked = ShardedLinear._allocation_config(config, partition)
        return config_with(
            checked, gradient_accumulation_fusion=config.gradient_accumulation_fusion
        )


class UnalignedTEColumnParallelLinear(_UnalignedTELinear, stock.TEColumnParallelLinear):
    sharded_dims, split_size = COLUMN_DIMS, "output_size"


class UnalignedTELayerNormColumnParallelLinear(
    _UnalignedTELinear, stock.TELayerNormColumnParallelLinear
):
    sharded_dims, split_size = COLUMN_DIMS, "output_size"


class UnalignedTERowParallelLinear(_UnalignedTELinear, stock.TERowParallelLinear):
    sharded_dims, split_size = ROW_DIMS, "input_size"


class UnalignedTEColumnParallelGroupedLinear(ShardedExperts, stock.TEColumnParallelGroupedLinear):
    expert_dims, split_size = COLUMN_DIMS, "output_size"


class UnalignedTERowParallelGroupedLinear(ShardedExperts, stock.TERowParallelGroupedLinear):
    expert_dims, split_size = ROW_DIMS, "input_size"
