"""The linears of all of a rank's experts in one layer, with a `weight0`, a `weight1` and so on."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar

from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import TransformerConfig
from torch.distributed import ProcessGroup

from mindspeed_tp.layers.sharded import InitMethod, ShardedLayer, config_with
from mindspeed_tp.layout import Partition


class ShardedExperts(ShardedLayer):
    """Mixed into a grouped linear. Its owner draws the weights, with `initialise`."""

    #: For one expert.
    expert_dims: ClassVar[dict[str, int]]
    split_size: ClassVar[str]
    is_expert = True

    def __init__(self, *args: Any, **options: Any) -> None:
        self.construct(super(ShardedLayer, self).__init__, *args, **options)

    def construct(
        self,
        allocate: Callable[..., None],
        num_gemms: int,
        input_size: int,
        output_size: int,
        *,
        config: TransformerConfig,
        init_method: InitMethod,
        pg_collection: ProcessGroupCollection,
        partition: Partition,
        **options: Any,
    ) -> None:
        group = pg_collection.expt_tp
        sizes = {"input_size": input_size, "output_size": output_size}
        sizes[self.split_size] = partition.split.sizes[group.rank()] * group.size()
        options.update(init_method=init_method, pg_collection=pg_collection)
        allocate(
            num_gemms, **sizes, config=config_with(config, perform_initialization=False), **options
        )
        self._expert_group, self._init_method = group, init_method
        self.sharded_dims = {
            f"{name}{expert}": dim
            for expert in range(num_gemms)
            for name, dim in self.expert_dims.items()
        }
        self._mark_shard(config, partition, stride=len(partition.ranges[0]))

    @property
    def shard_group(self) -> ProcessGroup:
        return self._expert_group

    def initialise(self, expert: int) -> None:
        weight, bias = getattr(self, f"weight{expert}"), getattr(self, f"bias{expert}")
        self._initialise(weight, bias, self._init_method)
