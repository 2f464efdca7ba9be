"""The base of all unaligned layers: it makes Megatron's constructor allocate an uneven shard."""

from __future__ import annotations

import copy
import functools
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar, TypeVar, cast

import torch
from megatron.core import ModelParallelConfig
from megatron.core.utils import get_tensor_model_parallel_group_if_none
from torch.distributed import ProcessGroup
from torch.nn import Module

from mindspeed_tp.collectives.history import record_features, registry_of
from mindspeed_tp.errors import UnsupportedError
from mindspeed_tp.layers import parameters
from mindspeed_tp.layers.checkpoints import placed_by
from mindspeed_tp.layers.initialization import InitMethod, reset_parameters
from mindspeed_tp.layers.shard_spec import ShardSpec, strided
from mindspeed_tp.layers.state import state_of
from mindspeed_tp.layout import Split, refusals
from mindspeed_tp.layout.limits import require_one_per_rank
from mindspeed_tp.layout.reasons import Reasons
from mindspeed_tp.layout.split_registry import FeatureKind, FeatureSplit
from mindspeed_tp.ops.user_code import is_user_code

# This package is in `sys.modules` once the adaptor or `gpt_from_hf` has installed the patches.
_ADAPTOR = "mindspeed_tp_patches"

#: A spec, or a function that makes one from the size that Megatron asks for.
SpecOrMaker = ShardSpec | Callable[[int], ShardSpec]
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
    """Returns a shallow copy of a Megatron config with `changes`, which are not validated."""
    changed = copy.copy(config)
    vars(changed).update(changes)
    return changed


def nominal_sizes(ranks: int, **own_sizes: int) -> dict[str, int]:
    """Returns the sizes to give a constructor of Megatron's so that this rank gets `own_sizes`.

    Those constructors divide each size by the number of ranks.
    """
    return {name: size * ranks for name, size in own_sizes.items()}


def unless_patched(forward: Forward) -> Forward:
    """Decorates our `forward`, so that Megatron's runs in its place if a user has patched that.

    With the adaptor, Megatron's code is right on uneven shards too, but overlaps less traffic.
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

    # torch.compile can trace neither the collectives in flight nor the forward context.
    return cast(Forward, torch.compiler.disable(choose))


class ShardedLayer:
    """A mixin that gives a layer of Megatron's a shard of any size.

    It takes Megatron's arguments, and a `shard_spec` for the weight, which overrides the size that
    is split. Without one the features are split as evenly as possible, the first ranks taking more.
    """

    #: The constructor's positional arguments, and the one of them that is split.
    size_arguments: ClassVar[tuple[str, ...]]
    split_argument: ClassVar[str]
    #: The parameters that are split, each with its dimension.
    split_dims: ClassVar[dict[str, int]]
    config: ModelParallelConfig
    tp_group: ProcessGroup
    weight: Any

    def __init__(self, *args: int, shard_spec: SpecOrMaker | None = None, **options: Any) -> None:
        sizes = self._pop_sizes(args, options)
        if callable(shard_spec):
            shard_spec = shard_spec(sizes[self.split_argument])
        if shard_spec:
            sizes[self.split_argument] = shard_spec.split.total
        allocate, construct = super().__init__, functools.partial(self.construct, spec=shard_spec)
        if is_user_code(allocate) and _ADAPTOR in sys.modules:
            # A user's patch gets the true sizes. The adaptor's patch inside it calls `construct`.
            state_of(self).construct = construct
            allocate(*sizes.values(), **options)
        else:
            construct(allocate, *sizes.values(), **options)

    def construct(
        self,
        allocate: Callable[..., None],
        *args: int,
        config: ModelParallelConfig,
        init_method: InitMethod,
        spec: ShardSpec | None = None,
        **options: Any,
    ) -> None:
        """Runs `allocate`, which is Megatron's constructor, and then initializes the weights.

        That constructor gets this rank's size times the number of ranks, with initialization off.
        """
        sizes, group = self._pop_sizes(args, options), self._choose_group(options)
        spec = self._valid_spec(spec, sizes[self.split_argument], options.get("stride", 1), group)
        nominal = sizes | nominal_sizes(group.size(), **{self.split_argument: spec.own_size})
        uninitialized = self._allocation_config(config, spec)
        allocate(*nominal.values(), config=uninitialized, init_method=init_method, **options)
        self.config = config
        self._set_spec(spec)
        for name in sizes.keys() & vars(self):  # The constructor has stored the nominal size.
            setattr(self, name, sizes[name])
        self._finish(init_method, options)

    def _finish(self, init_method: InitMethod, options: dict[str, Any]) -> None:
        record_features(self.shard_spec.split, self.shard_spec.group)
        whole = reset_parameters(self, init_method)
        if options.get("keep_master_weight_for_test"):
            self.master_weight = whole

    def _pop_sizes(self, args: tuple[int, ...], options: dict[str, Any]) -> dict[str, int]:
        """Returns the sizes by name. It takes those that were given by name out of `options`."""
        given = dict(zip(self.size_arguments, args, strict=False))
        missing = [name for name in self.size_arguments if name not in given.keys() | options]
        if missing or len(args) > len(given):
            names = ", ".join(self.size_arguments)
            raise TypeError(f"{type(self).__name__} takes {names}, and all else by keyword.")
        return {n: given[n] if n in given else options.pop(n) for n in self.size_arguments}

    def _choose_group(self, options: dict[str, Any]) -> ProcessGroup:
        """Returns the group that splits the layer, and stores it in the constructor's options."""
        is_expert = options.get("is_expert", False)
        options["tp_group"] = tp_group_or_default(options.get("tp_group"), is_expert)
        return options["tp_group"]

    def _valid_spec(
        self, spec: ShardSpec | None, size: int, stride: int, group: ProcessGroup
    ) -> ShardSpec:
        """Checks `spec` and binds it to `group`. With no spec, it splits as evenly as possible."""
        ranks = group.size()
        if spec is None:
            if size % stride:
                raise ValueError(f"{size} features do not form stride={stride} equal blocks.")
            require_one_per_rank(size // stride, "features", ranks)
            spec = strided(0, Split.balanced(size // stride, ranks), stride)
            registry_of(group).record(self.standalone_split(spec.split))
        if (spec.split.total, spec.split.ranks) != (size, ranks):
            raise ValueError(f"Shards {spec.split.sizes} are not {size} features on {ranks} ranks.")
        return replace(spec, group=group, is_stock=False)

    def _allocation_config(
        self, config: ModelParallelConfig, spec: ShardSpec
    ) -> ModelParallelConfig:
        refusals.check_config(config, Reasons.of_shards(spec.split), spec.axis)
        return config_with(config, perform_initialization=False, gradient_accumulation_fusion=False)

    def _set_spec(self, spec: ShardSpec) -> None:
        """Registers `spec` for the weight and the bias. Subclasses update what follows from it."""
        specs = {name: replace(spec, dim=dim) for name, dim in self.split_dims.items()}
        parameters.register(cast(Module, self), specs)

    @property
    def shard_spec(self) -> ShardSpec:
        return cast(ShardSpec, parameters.weight_spec(self))

    @classmethod
    def standalone_split(cls, split: Split) -> FeatureSplit:
        """Returns the registry's entry for a layer of this class that is built outside a model."""
        return FeatureSplit(
            split, FeatureKind.INNER if cls.split_dims["weight"] else FeatureKind.DIRECT
        )

    def is_patched(self) -> bool:
        """Whether a user has patched a method of Megatron's class that our `forward` skips."""
        return is_user_code(super().forward)  # type: ignore[misc]

    def register_forward_hook(self, hook: Callable[..., object], **options: Any) -> Any:
        """Also registers the layer's width, so that what a hook gathers is not taken for logits."""
        spec = self.shard_spec
        if spec.dim == 0 and spec.split.even and not state_of(self).logits_width:
            registry_of(spec.group).record(FeatureSplit(spec.split, FeatureKind.INNER))
        return super().register_forward_hook(hook, **options)  # type: ignore[misc]

    @torch.no_grad()
    def reshard(self, spec: ShardSpec) -> None:
        """Moves the rows of a newly built layer to follow `spec`. All its ranks call it."""
        old_specs = parameters.specs_of(self)
        registry_of(self.shard_spec.group).withdraw(self.standalone_split(self.shard_spec.split))
        self._set_spec(replace(spec, group=self.shard_spec.group))
        for name, new in parameters.specs_of(self).items():
            old = old_specs[name]
            if (parameter := getattr(self, name)) is not None and new.ranges != old.ranges:
                parameter.data = new.shard(old.gather(parameter))

    def sharded_state_dict(self, prefix: str = "", *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Corrects each shard's offsets, so that the layer also saves without the adaptor."""
        entries = super().sharded_state_dict(prefix, *args, **kwargs)  # type: ignore[misc]
        for name, spec in parameters.specs_of(self).items():
            if prefix + name in entries:
                entries[prefix + name] = placed_by(spec, entries[prefix + name])
        return entries

    def __repr__(self) -> str:
        weight = getattr(self, next(iter(parameters.specs_of(self))))
        shape = None if weight is None else tuple(weight.shape)
        return f"{type(self).__name__}(weight={shape}, shards={self.shard_spec.split.sizes})"
