"""TE's linears with uneven shards. TE's collectives never carry the dimension that is split."""

from __future__ import annotations

from megatron.core import ModelParallelConfig
from megatron.core.extensions import transformer_engine as stock

from mindspeed_tp.layers.grouped import ShardedExperts
from mindspeed_tp.layers.linear import COLUMN_DIMS, ROW_DIMS, ShardedLinear
from mindspeed_tp.layers.shard_spec import ShardSpec


class _UnalignedTELinear(ShardedLinear):
    def _allocation_config(
        self, config: ModelParallelConfig, spec: ShardSpec
    ) -> ModelParallelConfig:
        """Leaves `gradient_accumulation_fusion` as it is, since TE implements that itself."""
        changed = super()._allocation_config(config, spec)
        changed.gradient_accumulation_fusion = config.gradient_accumulation_fusion
        return changed


class UnalignedTEColumnParallelLinear(_UnalignedTELinear, stock.TEColumnParallelLinear):
    split_dims, split_argument = COLUMN_DIMS, "output_size"


class UnalignedTELayerNormColumnParallelLinear(
    _UnalignedTELinear, stock.TELayerNormColumnParallelLinear
):
    split_dims, split_argument = COLUMN_DIMS, "output_size"


class UnalignedTERowParallelLinear(_UnalignedTELinear, stock.TERowParallelLinear):
    split_dims, split_argument = ROW_DIMS, "input_size"


class UnalignedTEColumnParallelGroupedLinear(ShardedExperts, stock.TEColumnParallelGroupedLinear):
    split_dims, split_argument = COLUMN_DIMS, "output_size"


class UnalignedTERowParallelGroupedLinear(ShardedExperts, stock.TERowParallelGroupedLinear):
    split_dims, split_argument = ROW_DIMS, "input_size"
