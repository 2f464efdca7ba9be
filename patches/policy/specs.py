"""Replaces the linears in a Megatron module spec with the unaligned ones."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache
from typing import Any

from megatron.core.extensions import transformer_engine as te
from megatron.core.tensor_parallel.layers import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer.mlp import MLP
from megatron.core.transformer.spec_utils import ModuleSpec

from mindspeed_tp.backends.libraries import has_te
from mindspeed_tp.layers import parameters
from mindspeed_tp.layers.grouped import ShardedExperts
from mindspeed_tp.layers.like_te.experts import (
    ColumnParallelGroupedLinear,
    RowParallelGroupedLinear,
)
from mindspeed_tp.layers.like_te.linear import (
    LayerNormColumnParallelLinear,
    UnalignedLayerNormColumnParallelLinear,
)
from mindspeed_tp.layers.linear import UnalignedColumnParallelLinear, UnalignedRowParallelLinear
from mindspeed_tp.layers.sharded import ShardedLayer, SpecOrMaker
from mindspeed_tp.layout import refusals
from mindspeed_tp.layout.decision import Unaligned
from mindspeed_tp.layout.reasons import Reasons
from mindspeed_tp.ops.user_code import is_foreign

_FOR_LOCAL_CLASSES: dict[type, type] = {
    ColumnParallelLinear: UnalignedColumnParallelLinear,
    LayerNormColumnParallelLinear: UnalignedLayerNormColumnParallelLinear,
    RowParallelLinear: UnalignedRowParallelLinear,
    ColumnParallelGroupedLinear: ColumnParallelGroupedLinear,
    RowParallelGroupedLinear: RowParallelGroupedLinear,
}


@cache
def _for_te_classes() -> dict[type, tuple[type, type]]:
    """Maps each TE linear to its unaligned subclass, and to our equivalent without TE."""
    if not has_te():
        return {}
    from mindspeed_tp.layers.te import linear

    without_te = {
        "TEColumnParallelLinear": UnalignedColumnParallelLinear,
        "TELayerNormColumnParallelLinear": UnalignedLayerNormColumnParallelLinear,
        "TERowParallelLinear": UnalignedRowParallelLinear,
        "TEColumnParallelGroupedLinear": ColumnParallelGroupedLinear,
        "TERowParallelGroupedLinear": RowParallelGroupedLinear,
    }
    return {
        getattr(te, name): (getattr(linear, f"Unaligned{name}"), ours)
        for name, ours in without_te.items()
    }


def linear_classes() -> tuple[type, ...]:
    """Returns the linear classes that, once patched, accept a sequence that does not divide."""
    return (*_FOR_LOCAL_CLASSES, *_for_te_classes())


def counterpart(stock: Any, keeps_te: bool) -> type | None:
    """Returns the unaligned class for `stock`, which may be `stock` itself, or None if unknown."""
    if pair := _for_te_classes().get(stock):
        return pair[0] if keeps_te else pair[1]
    if stock in _FOR_LOCAL_CLASSES:
        return _FOR_LOCAL_CLASSES[stock]
    if ShardedLayer in stock.__mro__:
        return stock
    base = next((each for each in stock.__mro__ if each in linear_classes()), None)
    unaligned = base and counterpart(base, keeps_te=True)
    return with_subclass(unaligned, stock) if unaligned else None


def with_subclass(unaligned: Any, subclass: Any) -> type | None:
    """Joins a user's subclass of a stock layer with that layer's unaligned class.

    The unaligned class comes first. It treats the subclass as it does a user's patch of the stock
    layer, and so runs its code. Returns None for grouped linears, and for Megatron's own
    subclasses, which have other kernels.
    """
    if issubclass(unaligned, ShardedExperts) or not is_foreign(subclass.__module__, ["megatron"]):
        return None

    def construct(layer: Any, *args: Any, **options: Any) -> None:
        unaligned.__init__(layer, *args, **options)
        own = parameters.specs_of(layer)
        for name, parameter in layer.named_parameters():
            if getattr(parameter, "tensor_model_parallel", False) and name not in own:
                reasons = Reasons.of_shards(layer.shard_spec.split)
                raise refusals.refusal("own_split", reasons, f"{subclass.__name__}.{name}")

    members = {"__init__": construct, "__module__": subclass.__module__}
    return type(subclass.__name__, (unaligned, subclass), members)


def with_unaligned_linears(
    submodules: Any, decision: Unaligned, axis: str, shard_specs: Mapping[str, SpecOrMaker]
) -> Any:
    """Returns a spec's submodules with an unaligned linear for each name in `shard_specs`."""
    linears = {}
    for name, spec in shard_specs.items():
        along_axis = spec if callable(spec) else replace(spec, axis=axis)
        params = getattr(getattr(submodules, name), "params", {}) | {"shard_spec": along_axis}
        linears[name] = ModuleSpec(unaligned_class(submodules, name, decision), params)
    return replace(submodules, **linears)


def unaligned_class(submodules: object, name: str, decision: Unaligned) -> type:
    asked_for = class_in(getattr(submodules, name))
    found = counterpart(asked_for, decision.keeps_te) if isinstance(asked_for, type) else None
    if found is None:
        raise foreign_layer(name, asked_for, decision.reasons)
    if decision.unit > 1 and not issubclass(found, tuple(_for_te_classes())):
        raise refusals.refusal("fp8_layers", decision.reasons, f"{name}={found.__name__}")
    return found


class _Built:
    """Megatron calls only a class in a spec, and not a function."""

    def __new__(cls, *args: Any, build: Callable[..., Any], **kwargs: Any) -> Any:
        return build(*args, **kwargs)


def built_by(build: Callable[..., Any]) -> ModuleSpec:
    """Returns a spec that hands the constructor's arguments to `build`."""
    return ModuleSpec(_Built, params={"build": build})


def class_in(spec: object) -> Any:
    return spec.module if isinstance(spec, ModuleSpec) else spec


def has_fused_norm(spec: object) -> bool:
    fused = (LayerNormColumnParallelLinear, UnalignedLayerNormColumnParallelLinear)
    of_te = (te.TELayerNormColumnParallelLinear,) if has_te() else ()
    return isinstance(class_in(spec), type) and issubclass(class_in(spec), (*fused, *of_te))


def skips_its_linears(mlp: object) -> bool:
    """Whether `mlp` is a fused MLP of TE's, which bypasses its linears' `forward`."""
    return type(mlp).__module__ == te.__name__ and isinstance(mlp, MLP)


def foreign_layer(name: str, layer: object, reasons: Reasons) -> Exception:
    return refusals.refusal("other_layers", reasons, f"{name}={getattr(layer, '__name__', layer)}")
