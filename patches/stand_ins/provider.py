"""Replaces `TESpecProvider`, from which Megatron builds TE's specs, when TE is not installed."""

from __future__ import annotations

from dataclasses import fields, is_dataclass, replace
from functools import partial
from typing import Any

from megatron.core.extensions import transformer_engine as te
from megatron.core.models.backends import LocalSpecProvider
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe import experts
from megatron.core.transformer.torch_norm import WrappedTorchNorm

from mindspeed_tp.backends import libraries
from mindspeed_tp.layers.like_te.experts import (
    ColumnParallelGroupedLinear,
    RowParallelGroupedLinear,
)
from mindspeed_tp.layers.like_te.linear import LayerNormColumnParallelLinear, ReplicatedLinear
from mindspeed_tp.layers.unfused_attention import LocalAttentionForTE
from mindspeed_tp_patches.engine import Call, patch, versions
from mindspeed_tp_patches.stand_ins.absent import record

_GROUPED = {"linear_fc1": ColumnParallelGroupedLinear, "linear_fc2": RowParallelGroupedLinear}
IN_PLACE_OF_TE = {
    "TELayerNormColumnParallelLinear": LayerNormColumnParallelLinear,
    "TEColumnParallelLinear": ColumnParallelLinear,
    "TERowParallelLinear": RowParallelLinear,
    "TELinear": ReplicatedLinear,
    "TEDotProductAttention": LocalAttentionForTE,
    "TENorm": WrappedTorchNorm,
}


class SpecProviderLikeTE(LocalSpecProvider):
    """A `BackendSpecProvider` for models with TE's parameter names and meaning of masks."""

    #: Specs that name TE's classes directly must still report that they need TE.
    REQUIRES = "transformer_engine"

    def __init__(self, use_te_op_fuser: bool = False, **options: object) -> None:
        super().__init__(**options)

    def linear(self) -> type:
        return ReplicatedLinear

    def fuse_layernorm_and_linear(self) -> bool:
        return True

    def column_parallel_layer_norm_linear(self) -> type:
        return LayerNormColumnParallelLinear

    def layer_norm(self, *args: object, **options: object) -> type:
        return WrappedTorchNorm  # It follows the config, as TE's does.

    def core_attention(self) -> type:
        return LocalAttentionForTE

    def grouped_mlp_modules(self, moe_use_grouped_gemm: bool, *args: Any, **options: Any) -> Any:
        sequential = super().grouped_mlp_modules(False, *args, **options)
        if not moe_use_grouped_gemm:
            return sequential
        if isinstance(sequential, tuple):
            return experts.TEGroupedMLP, replace(sequential[1], **_GROUPED)
        return partial(experts.TEGroupedMLP, submodules=experts.GroupedMLPSubmodules(**_GROUPED))


@patch(
    "megatron.core.models.backends:LocalSpecProvider.grouped_mlp_modules",
    releases=versions.HAS_LEGACY_GROUPED_EXPERTS,
    part="MoE",
    reason="Its grouped experts need a library that may be absent.",
)
def local_experts(call: Call, provider: LocalSpecProvider, moe_use_grouped_gemm: bool) -> object:
    if not moe_use_grouped_gemm or libraries.has("grouped_gemm"):
        return call()
    record("experts one by one")
    return call(moe_use_grouped_gemm=False)


@patch(
    "megatron.core.models.gpt.experimental_attention_variant_module_specs"
    ":_get_backend_spec_provider",
    part="Gated DeltaNet",
    on_import=True,
    only_if=lambda: not libraries.has_te(),
    reason="It takes TE's provider, which is absent.",
)
def provider_for_variants(call: Call, config: TransformerConfig) -> object:
    return SpecProviderLikeTE() if config.transformer_impl == "transformer_engine" else call()


def without_te(spec: Any) -> Any:
    """Returns a copy of a spec that names TE's classes, with this provider's in their place."""
    by_identity = {id(getattr(te, name)): ours for name, ours in IN_PLACE_OF_TE.items()}

    def converted(part: Any) -> Any:
        if isinstance(part, partial):
            keywords = {name: converted(each) for name, each in part.keywords.items()}
            return partial(converted(part.func), *part.args, **keywords)
        if is_dataclass(part) and not isinstance(part, type):
            return replace(part, **{f.name: converted(getattr(part, f.name)) for f in fields(part)})
        if type(part) is list:
            return list(map(converted, part))
        return by_identity.get(id(part), part)

    return converted(spec)
