"""Megatron's classes for TE, for a framework that builds, subclasses and tests for them by name."""

from __future__ import annotations

from typing import Any

from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer import TransformerConfig

from mindspeed_tp.layers.like_te import experts, linear
from mindspeed_tp_patches.stand_ins.provider import IN_PLACE_OF_TE


class _Wider(type):
    """A class of this type also counts as its instances the layers that its `also` accepts."""

    def __instancecheck__(cls, layer: object) -> bool:
        also = vars(cls).get("also")  # A framework's subclass does not inherit it.
        return super().__instancecheck__(layer) or bool(also and also(layer))


class TELinear(linear.ReplicatedLinear, metaclass=_Wider):
    @staticmethod
    def also(layer: Any) -> bool:
        """With TE, all linears but the output layer derive from this class."""
        if not isinstance(
            layer, (linear.ReplicatedLinear, ColumnParallelLinear, RowParallelLinear)
        ):
            return False
        is_tied = layer.weight is None
        return not (is_tied or getattr(layer.weight, "is_embedding_or_output_parameter", False))


class TELayerNormColumnParallelLinear(linear.LayerNormColumnParallelLinear, metaclass=_Wider):
    @staticmethod
    def also(layer: object) -> bool:
        return isinstance(layer, linear.NormFirst)


class TEGroupedLinear(metaclass=_Wider):
    """Serves only `isinstance`, so that what a framework sets on it does not reach our layers."""

    @staticmethod
    def also(layer: object) -> bool:
        kinds = experts.ColumnParallelGroupedLinear, experts.RowParallelGroupedLinear
        return isinstance(layer, kinds)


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
