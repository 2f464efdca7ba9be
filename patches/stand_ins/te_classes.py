"""Megatron's classes for TE, for a framework that builds, subclasses and tests for them by name."""

from __future__ import annotations

from abc import ABC
from typing import Any

from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer import TransformerConfig

from mindspeed_tp.layers.like_te import experts, linear
from mindspeed_tp_patches.stand_ins.provider import IN_PLACE_OF_TE


class TELinear(linear.ReplicatedLinear, ABC):
    """The column- and row-parallel linears are instances too, as they are with TE."""

    @classmethod
    def __subclasshook__(cls, kind: type) -> Any:
        kinds = linear.ReplicatedLinear, ColumnParallelLinear, RowParallelLinear
        return issubclass(kind, kinds) if cls is TELinear else NotImplemented


class TELayerNormColumnParallelLinear(linear.LayerNormColumnParallelLinear, ABC):
    @classmethod
    def __subclasshook__(cls, kind: type) -> Any:
        is_this_class = cls is TELayerNormColumnParallelLinear
        return issubclass(kind, linear.NormFirst) if is_this_class else NotImplemented


class TEGroupedLinear(ABC):  # noqa: B024
    """Serves only `isinstance`, so that what a framework sets on it does not reach our layers."""


TEGroupedLinear.register(experts.ColumnParallelGroupedLinear)
TEGroupedLinear.register(experts.RowParallelGroupedLinear)


def _device_and_dtype(config: TransformerConfig) -> dict[str, object]:
    like = linear.new_parameter(config, 0)
    return {"device": like.device, "params_dtype": like.dtype}


BY_NAME: dict[str, object] = {
    **IN_PLACE_OF_TE,
    "TELinear": TELinear,
    "TELayerNormColumnParallelLinear": TELayerNormColumnParallelLinear,
    "TEGroupedLinear": TEGroupedLinear,
    "TEColumnParallelGroupedLinear": experts.ColumnParallelGroupedLinear,
    "TERowParallelGroupedLinear": experts.RowParallelGroupedLinear,
    "TEFusedMLP": None,
    "SplitAlongDim": None,
    "_get_extra_te_kwargs": _device_and_dtype,
}
