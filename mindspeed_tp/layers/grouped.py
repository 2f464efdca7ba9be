"""Grouped linears, which hold all of a rank's experts as `weight0`, `weight1` and so on."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, cast

from megatron.core import ModelParallelConfig
from torch.distributed import ProcessGroup
from torch.nn import Module

from mindspeed_tp.layers import parameters
from mindspeed_tp.layers.initialization import InitMethod, reset_parameters
from mindspeed_tp.layers.shard_spec import ShardSpec
from mindspeed_tp.layers.sharded import ShardedLayer, config_with


class ShardedExperts(ShardedLayer):
    """A mixin that gives a grouped linear uneven shards. `shard_spec` describes one expert.

    The MLP initializes the weights with `reset_expert`, in the same order as sequential experts.
    """

    size_arguments = "num_gemms", "input_size", "output_size"
    is_expert = True
    num_gemms: int

    def __init__(self, *args: int, shard_spec: ShardSpec, **options: Any) -> None:
        self.construct(super(ShardedLayer, self).__init__, *args, spec=shard_spec, **options)

    def _choose_group(self, options: dict[str, Any]) -> ProcessGroup:
        return options["pg_collection"].expt_tp

    def _allocation_config(
        self, config: ModelParallelConfig, spec: ShardSpec
    ) -> ModelParallelConfig:
        """Refuses no feature, since grouped experts are also used among stock's layers."""
        return config_with(config, perform_initialization=False)

    def _set_spec(self, spec: ShardSpec) -> None:
        specs = {name: replace(spec, dim=dim) for name, dim in self.split_dims.items()}
        of_all = {f"{name}{n}": specs[name] for n in range(self.num_gemms) for name in specs}
        parameters.register(cast(Module, self), of_all)

    def _finish(self, init_method: InitMethod, options: dict[str, Any]) -> None:
        self._init_method = init_method

    def reset_expert(self, expert: int) -> None:
        reset_parameters(self, self._init_method, expert)
