"""New linears that line up with an existing one, as the factors of a LoRA adapter must."""

from __future__ import annotations

import importlib
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core import tensor_parallel
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import MegatronModule, TransformerConfig
from megatron.core.transformer.utils import make_sharded_tensors_for_checkpoint
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.nn import Module

from mindspeed_tp.collectives import functions
from mindspeed_tp.layers import parameters
from mindspeed_tp.layers.initialization import InitMethod
from mindspeed_tp.layers.like_te import experts
from mindspeed_tp.layers.like_te.linear import LikeMegatronsLinears, new_parameter
from mindspeed_tp.layers.linear import UnalignedColumnParallelLinear, UnalignedRowParallelLinear
from mindspeed_tp.layers.shard_spec import ShardSpec
from mindspeed_tp.layers.sharded import config_with
from mindspeed_tp.layers.state import state_of
from mindspeed_tp.layout import axes, refusals

_FEATURES_OFF = {
    name: refusals.OFF.get(name)
    for each in refusals.REFUSED.values()
    if each.needs is not refusals.Needs.ALL
    for name in each.fields
}


def leaves_communication_to_caller(base: Any) -> bool:
    """Whether `base` runs no collectives, as in an expert or an overlapped shared expert."""
    return getattr(base, "explicit_expert_comm", False) or (
        getattr(base, "parallel_mode", "column") is None
    )


def _is_expert(base: Any) -> bool:
    return hasattr(base, "num_gemms") or getattr(base, "is_expert", False)


def split_like(
    base: Any, spec: ShardSpec, features: int, init_method: InitMethod, bias: bool, shared: bool
) -> Module:
    """Builds a linear that is split as `base` is. `features` is the size that is not split."""
    is_column, total = spec.dim == 0, spec.split.total
    sizes = (features, total) if is_column else (total, features)
    # An adapter is initialized even where the model's own weights are only loaded.
    config = config_with(base.config, perform_initialization=True)
    config.sequence_parallel = getattr(base, "sequence_parallel", False)
    if spec.is_stock:  # The base may use features that our layers lack. The factor does without.
        spec, config = replace(spec, axis=axes.NONE), config_with(config, **_FEATURES_OFF)
    options = {"config": config, "init_method": init_method, "shard_spec": spec}
    options |= {"bias": bias, "skip_bias_add": False, "is_expert": _is_expert(base)}
    if hasattr(base, "num_gemms") and not shared:
        layer = _grouped_like(base, is_column, sizes, options)
    else:
        layer = _single_like(base, is_column, sizes, options | {"tp_group": spec.group}, shared)
    if (width := state_of(base).logits_width) and not base.gather_output:
        layer.register_forward_hook(partial(_with_spare_zeros, width))
    reduce_gradients_like(base, layer)
    return layer


def _with_spare_zeros(
    width: int, layer: Module, inputs: object, outputs: tuple[Tensor, object]
) -> tuple[Tensor, object]:
    """Pads a layer's output to `width`, so that it can be added to the padded logits."""
    result, bias = outputs
    return F.pad(result, (0, width - result.size(-1))), bias


def _te_classes(base: Module) -> Any:
    """Returns the module of our TE linears if `base` is a TE layer, and otherwise None."""
    is_tes = any(each.__module__.startswith("transformer_engine") for each in type(base).__mro__)
    return importlib.import_module("mindspeed_tp.layers.te.linear") if is_tes else None


def _grouped_like(base: Any, is_column: bool, sizes: tuple[int, int], options: dict) -> Module:
    kinds = experts.RowParallelGroupedLinear, experts.ColumnParallelGroupedLinear
    if te := _te_classes(base):
        kinds = te.UnalignedTERowParallelGroupedLinear, te.UnalignedTEColumnParallelGroupedLinear
    groups = base._pg_collection
    layer = kinds[is_column](base.num_gemms, *sizes, pg_collection=groups, **options)
    for expert in range(base.num_gemms):
        layer.reset_expert(expert)
    return layer


def _single_like(
    base: Any, is_column: bool, sizes: tuple[int, int], options: dict, shared: bool
) -> Module:
    kinds: Any = UnalignedRowParallelLinear, UnalignedColumnParallelLinear
    if te := not shared and _te_classes(base):
        kinds = te.UnalignedTERowParallelLinear, te.UnalignedTEColumnParallelLinear
    if is_column:
        options["gather_output"] = getattr(base, "gather_output", False)
    else:
        options["input_is_parallel"] = getattr(base, "input_is_parallel", True)
    layer = kinds[is_column](*sizes, **options)
    if leaves_communication_to_caller(base) and te:
        layer.parallel_mode = None
    elif leaves_communication_to_caller(base):
        layer.explicit_expert_comm = True
    return layer


def reduce_gradients_like(base: Module, factor: Module) -> None:
    """Makes `factor` reduce its gradients over the same data-parallel ranks as `base`."""
    over_all = getattr(next(base.parameters(), None), "allreduce", True)
    for parameter in factor.parameters():
        vars(parameter)["allreduce"] = over_all


@torch.no_grad()
def copy_from_first_rank(parameter: Tensor, whole: Tensor, group: ProcessGroup) -> None:
    """Sets `parameter` to its shard of rank 0's `whole`, whose random values match TP=1."""
    whole = whole.cuda()
    dist.broadcast(whole, group_src=0, group=group)
    spec = parameters.spec_of(parameter)
    parameter.copy_(spec.shard(whole) if spec else whole)


class _ShardDropout(torch.nn.Dropout):
    def forward(self, input: Tensor) -> Tensor:
        with tensor_parallel.get_cuda_rng_tracker().fork():
            return super().forward(input)


def dropout_on_shards(base: Any, dropout: Module) -> Module:
    """Returns a dropout for uneven shards, which draws from the tensor-parallel RNG stream.

    Unequal draws would put the ranks' default streams out of step. Under sequence parallelism
    Megatron has already given each rank its own stream.
    """
    is_uneven = parameters.unless_stock(parameters.weight_spec(base))
    if type(dropout) is torch.nn.Dropout and is_uneven and not base.config.sequence_parallel:
        return _ShardDropout(dropout.p).train(dropout.training)
    return dropout


class WholeFactor(LikeMegatronsLinears, MegatronModule):
    """The LoRA factor on the side where `base` is not split. Every rank has it whole."""

    def __init__(self, base: Any, input_size: int, output_size: int, group: ProcessGroup) -> None:
        config: TransformerConfig = base.config
        super().__init__(config)
        self.weight, self.tp_group = new_parameter(config, output_size, input_size), group
        # Without collectives in `base`, each rank has only one term of this weight's gradient.
        self.sees_one_term = leaves_communication_to_caller(base) and group.size() > 1
        has_own_tokens = getattr(base, "sequence_parallel", config.sequence_parallel)
        self.weight.sequence_parallel = has_own_tokens and not (
            self.sees_one_term or _is_expert(base)
        )
        self.is_expert = _is_expert(base)
        parameters.register(self, {})
        reduce_gradients_like(base, self)

    def forward(self, x: Tensor) -> tuple[Tensor, None]:
        weight = self.weight
        if self.sees_one_term:
            weight = functions.sum_gradients(weight, self.tp_group)
        return F.linear(x, weight), None  # [..., in] @ [out, in].T

    def sharded_state_dict(
        self, prefix: str = "", sharded_offsets: tuple = (), metadata: dict | None = None
    ) -> dict[str, Any]:
        name = "expt_dp" if self.is_expert else "dp_cp"
        replicas = getattr(ProcessGroupCollection.use_mpu_process_groups([name]), name)
        return make_sharded_tensors_for_checkpoint(
            {"weight": self.weight, "_extra_state": None},
            prefix,
            {},
            sharded_offsets,
            tp_group=self.tp_group,
            dp_cp_group=replicas,
        )
