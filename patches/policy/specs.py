"""Puts the unaligned linears into a spec."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from megatron.core.tensor_parallel.layers import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer.spec_utils import ModuleSpec

from mindspeed_tp.layers.linear import UnalignedColumnParallelLinear, UnalignedRowParallelLinear
from mindspeed_tp.layout import refusals
from mindspeed_tp.layout.reasons import Cause

_UNALIGNED = {
    ColumnParallelLinear: UnalignedColumnParallelLinear,
    RowParallelLinear: UnalignedRowParallelLinear,
    UnalignedColumnParallelLinear: UnalignedColumnParallelLinear,
    UnalignedRowParallelLinear: UnalignedRowParallelLinear,
}


def with_unaligned_linears(submodules: Any, cause: Cause, **options: dict[str, object]) -> Any:
    """A copy of a spec's submodules, with each named linear replaced by ours with its options."""
    specs = {
        name: ModuleSpec(unaligned_class(submodules, name, cause), params=params)
        for name, params in options.items()
    }
    return replace(submodules, **specs)


def unaligned_class(submodules: object, name: str, cause: Cause) -> type:
    asked_for = getattr(submodules, name)
    if not isinstance(asked_for, type) or asked_for not in _UNALIGNED:
        raise foreign_layer(name, asked_for, cause)
    return _UNALIGNED[asked_for]


def foreign_layer(name: str, layer: object, cause: Cause) -> Exception:
    return refusals.refusal("other_layers", cause, f"{name}={getattr(layer, '__name__', layer)}")
