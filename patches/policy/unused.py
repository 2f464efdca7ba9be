"""The sizes in a config that no layer of a spec uses, and that therefore need not divide."""

from __future__ import annotations

from typing import Any

from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.mlp import MLP
from megatron.core.transformer.moe.moe_layer import BaseMoELayer

from mindspeed_tp.layout import axes
from mindspeed_tp.layout.mixers import Mixer
from mindspeed_tp.layout.options import GATE
from mindspeed_tp_patches.policy import own_attention
from mindspeed_tp_patches.policy.specs import class_in


def unused_by(spec: Any, config: TransformerConfig) -> frozenset[str]:
    """Returns the axes that a layer's or block's spec does not use. Unknown classes use all."""
    specs = getattr(spec, "layer_specs", None) or getattr(
        getattr(spec, "submodules", None), "layer_specs", None
    )
    layers = [getattr(each, "submodules", None) for each in specs or [spec]]
    attentions, mlps = (
        [_class_built_by(getattr(layer, name, None)) for layer in layers]
        for name in ("self_attention", "mlp")
    )
    unused = set()
    # A block's spec has only this pipeline stage's layers, while all stages must decide alike.
    has_all_layers = not specs or config.pipeline_model_parallel_size == 1
    may_lack_attention = Mixer.all_of(config) and not has_all_layers
    if not (may_lack_attention or any(map(_has_stock_gate, attentions))):
        unused.add(GATE)
    if config.heterogeneous_block_specs:  # Each layer has a config of its own.
        unused.add(axes.FFN)
    if has_all_layers:
        if not any(kind is object or _is_gated_delta_net(kind) for kind in attentions):
            unused.add(axes.GDN_HEADS)
        if all(issubclass(kind, (BaseMoELayer, IdentityOp)) for kind in mlps):
            unused.add(axes.FFN)
        if all(issubclass(kind, (MLP, IdentityOp)) for kind in mlps):
            unused.add(axes.EXPERTS)
    return frozenset(unused)


def _class_built_by(spec: object) -> type:
    """Returns the class that a spec or a `partial` builds, or `object` if that is unknown."""
    builder = class_in(spec)
    builder = getattr(builder, "func", builder)
    builder = getattr(builder, "__self__", builder)
    return builder if isinstance(builder, type) else object


def _has_stock_gate(attention: type) -> bool:
    """Returns False for a subclass that forms its own queries, and so splits its own gate."""
    has_method = hasattr(attention, "get_query_key_value_tensors")
    return attention is object or (has_method and not own_attention.forms_own_qkv(attention))


def _is_gated_delta_net(kind: type) -> bool:
    return any(
        base.__module__.startswith("megatron.core.ssm.gated_delta_net") for base in kind.__mro__
    )
