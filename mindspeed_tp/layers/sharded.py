"""What the layers with an uneven shard share: how they come by their part of the weights."""

from __future__ import annotations

import copy
import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from megatron.core import ModelParallelConfig, tensor_parallel
from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory
from megatron.core.utils import get_tensor_model_parallel_group_if_none
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.nn import Module

from mindspeed_tp.collectives.sizes import cuts_of, note_features
from mindspeed_tp.errors import UnsupportedError
from mindspeed_tp.layers import holdings
from mindspeed_tp.layers.holdings import Holding, take_shard
from mindspeed_tp.layers.shard_descriptions import describe_uneven
from mindspeed_tp.layout import Partition, Split, refusals
from mindspeed_tp.layout.cuts import Cut, Use
from mindspeed_tp.layout.limits import require_one_per_rank
from mindspeed_tp.layout.reasons import Reasons
from mindspeed_tp.ops.user_code import is_users

# Both the adaptor and `gpt_from_hf` import it, in order to install the patches.
_ADAPTOR = "mindspeed_tp_patches"

InitMethod = Callable[[Tensor], object]
Config = TypeVar("Config")
Forward = TypeVar("Forward", bound=Callable[..., Any])


def tp_group_or_default(group: ProcessGroup | None, is_expert: bool = False) -> ProcessGroup:
    if group is None:
        group = get_tensor_model_parallel_group_if_none(None, is_expert=is_expert)
    if group is None:
        raise RuntimeError(
            "There is no tensor-parallel group yet. Call torch.distributed.init_process_group and "
            "megatron.core.parallel_state.initialize_model_parallel first."
        )
    return group


def config_with(config: Config, **changes: object) -> Config:
    """A private copy of a Megatron config, changed without validation."""
    changed = copy.copy(config)
    vars(changed).update(changes)
    return changed


def unless_patched(forward: Forward) -> Forward:
    """Runs the `forward` of Megatron's class in its place, once a user has patched that.

    With the adaptor, Megatron's code is right on an uneven shard too. It only overlaps less.
    """

    @functools.wraps(forward)
    def choose(layer: ShardedLayer, *args: Any, **kwargs: Any) -> Any:
        if not layer.is_patched():
            return forward(layer, *args, **kwargs)
        if _ADAPTOR not in sys.modules:
            raise UnsupportedError(
                f"Megatron's class under {layer!r} is patched. Import "
                "mindspeed_tp.megatron_adaptor, so that the patch can run on uneven shards."
            )
        return super(ShardedLayer, layer).forward(*args, **kwargs)  # type: ignore[misc]

    # A compiled graph cannot hold the collectives in flight, nor the length on record.
    return cast(Forward, torch.compiler.disable(choose))


class ShardedLayer:
    """Mixed into a Megatron layer, whose constructor then allocates the uneven shard.

    That constructor gets a virtual size, this rank's size times the number of ranks, and a config
    with initialisation off. `_adopt_shard` then draws the weights at their true size.
    """

    #: The parameters that are split, and along which dimension.
    sharded_dims: dict[str, int]
    #: Takes Megatron's constructor, bound to this layer, and then the layer's own arguments.
    construct: Callable[..., None]

    partition: Partition
    tp_group: ProcessGroup
    weight: Any

    def __init__(self, *args: Any, partition: Partition | None = None, **kwargs: Any) -> None:
        allocate = super().__init__
        if is_users(allocate) and _ADAPTOR in sys.modules:
            # A user's patch gets the true sizes and, in the end, the weights. Inside it lies the
            # adaptor's patch, which calls `construct`.
            vars(self)["requested_partition"] = partition
            allocate(*args, **kwargs)
        else:
            self.construct(allocate, *args, partition=partition, **kwargs)

    @property
    def shard_group(self) -> ProcessGroup:
        """The ranks that have the other shards."""
        return self.tp_group

    def is_patched(self) -> bool:
        """Whether a user has patched a method of Megatron's class that our `forward` skips."""
        return is_users(super().forward)  # type: ignore[misc]

    @classmethod
    def direct_cut(cls, split: Split) -> Cut:
        """How a layer of this class is recorded if it was built outside any model."""
        return Cut(split, Use.INNER if cls.sharded_dims["weight"] else Use.DIRECT)

    def register_forward_hook(self, hook: Callable[..., object], **options: Any) -> Any:
        """A user's hook may gather the output, which then must not be taken for logits."""
        is_logits = hasattr(self, "logits_width")
        if self.sharded_dims.get("weight") == 0 and self.partition.split.even and not is_logits:
            cuts_of(self.shard_group).record(Cut(self.partition.split, Use.INNER))
        return super().register_forward_hook(hook, **options)  # type: ignore[misc]

    @torch.no_grad()
    def cut_anew(self, partition: Partition) -> None:
        """Moves the rows of a newly built layer. All ranks of its group call it."""
        cuts_of(self.shard_group).withdraw(self.direct_cut(self.partition.split))
        for name, held in holdings.of_layer(self).items():
            if (parameter := getattr(self, name)) is not None and partition != held.partition:
                parameter.data = held._replace(partition=partition).shard(held.gather(parameter))
        self._mark_shard(self.config, partition, stride=1)

    def _choose_partition(
        self, given: Partition | None, features: int, stride: int, group: ProcessGroup
    ) -> Partition:
        """`given`, checked; or single features with the first ranks taking one more."""
        ranks = group.size()
        if given is None:
            if features % stride:
                raise ValueError(f"{features} features do not form stride={stride} equal blocks.")
            require_one_per_rank(features // stride, "features", ranks)
            given = Partition.of(Split.balanced(features // stride, ranks), stride)
            cuts_of(group).record(self.direct_cut(given.split))
        if (given.split.total, given.split.ranks) != (features, ranks):
            raise ValueError(
                f"Shards {given.split.sizes} are not {features} features on {ranks} ranks."
            )
        note_features(given.split, group)
        return given

    @staticmethod
    def _allocation_config(
        config: ModelParallelConfig, partition: Partition
    ) -> ModelParallelConfig:
        refusals.check_config(config, Reasons.of_shards(partition.split))
        return config_with(config, perform_initialization=False, gradient_accumulation_fusion=False)

    def _adopt_shard(
        self,
        config: ModelParallelConfig,
        partition: Partition,
        init_method: InitMethod,
        stride: int = 1,
    ) -> Tensor | None:
        """Returns the whole weight, if it was drawn."""
        self._mark_shard(config, partition, stride)
        return self._initialise(self.weight, getattr(self, "bias", None), init_method)

    def _mark_shard(self, config: ModelParallelConfig, partition: Partition, stride: int) -> None:
        self.config, self.partition = config, partition
        dims, group = self.sharded_dims.items(), self.shard_group
        holdings.note(cast(Module, self), {n: Holding(dim, partition, group) for n, dim in dims})
        for name, dim in self.sharded_dims.items():
            if (parameter := getattr(self, name)) is not None:
                parameter.tensor_model_parallel = True
                parameter.partition_dim, parameter.partition_stride = dim, stride

    @torch.no_grad()
    def _initialise(self, weight: Any, bias: Any, init_method: InitMethod) -> Tensor | None:
        if not self.config.perform_initialization:
            return None
        if bias is not None:
            bias.zero_()
        if weight is None:
            return None
        if self.config.use_cpu_initialization:
            return self._draw_whole_weight(weight, init_method)
        expert = getattr(self, "is_expert", False)
        stream = [tensor_parallel.get_expert_parallel_rng_tracker_name()] if expert else []
        with tensor_parallel.get_cuda_rng_tracker().fork(*stream):
            init_method(weight)
        return None

    def _draw_whole_weight(self, weight: Any, init_method: InitMethod) -> Tensor:
        """The draw that stock makes on one rank, so every TP size starts from the same model."""
        shape, dim = list(weight.shape), weight.partition_dim
        shape[dim] = self.partition.split.total
        whole = torch.empty(shape, dtype=torch.float32)
        init_method(whole)
        weight.copy_(take_shard(whole, self.partition, self.shard_group.rank(), dim))
        return whole

    def sharded_state_dict(self, prefix: str = "", *args: Any, **kwargs: Any) -> dict[str, Any]:
        described = super().sharded_state_dict(prefix, *args, **kwargs)  # type: ignore[misc]
        for name in self.sharded_dims:
            if prefix + name in described:
                described[prefix + name] = self.describe_shard(described[prefix + name], name)
        return described

    @property
    def rows(self) -> tuple[range, ...]:
        """What this rank holds of each parameter in `sharded_dims`, along that dimension."""
        return self.partition.ranges[self.shard_group.rank()]

    def describe_shard(
        self, as_if_even: ShardedTensor, name: str
    ) -> ShardedTensor | ShardedTensorFactory:
        return describe_uneven(
            as_if_even, self.rows, self.partition.split.total, self.sharded_dims[name]
        )

    def _require_consecutive(self, option: str) -> None:
        if not self.partition.consecutive:
            raise UnsupportedError(
                f"{option} needs each rank's features in one run, but this layer's are interleaved "
                "(stride > 1). Build it with stride=1."
            )

    def __repr__(self) -> str:
        weight = getattr(self, next(iter(self.sharded_dims)))
        shape = None if weight is None else tuple(weight.shape)
        return f"{type(self).__name__}(weight={shape}, shards={self.partition.split.sizes})"
