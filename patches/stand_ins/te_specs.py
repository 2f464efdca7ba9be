"""What a spec says of Transformer Engine (TE), and the checkpoint keys that go with TE's spec."""

from __future__ import annotations

from functools import partial
from typing import TypeAlias

from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules
from torch.nn import Module

from mindspeed_tp.layers.unfused_attention import LocalAttentionForTE
from mindspeed_tp_patches.policy.specs import class_in

#: Of a layer, or of a block of layers.
Spec: TypeAlias = ModuleSpec | TransformerBlockSubmodules

_EXTRA_STATE = "_extra_state"
# The local spec stores its other norms under the key of the next linear.
_NORMS_OF_THEIR_OWN = ("final_layernorm", "q_layernorm", "k_layernorm")


def has_local_attention(spec: Spec) -> bool:
    return not _core_attentions(spec).isdisjoint((DotProductAttention, LocalAttentionForTE))


def lacks_te(spec: Spec) -> bool:
    """Whether the script asked for TE's layers, and there is no TE."""
    return LocalAttentionForTE in _core_attentions(spec)


def _core_attentions(spec: Spec) -> set[object]:
    layers = (
        getattr(each, "submodules", None) for each in getattr(spec, "layer_specs", None) or [spec]
    )
    parts = (getattr(getattr(each, "self_attention", None), "submodules", None) for each in layers)
    return {class_in(getattr(each, "core_attention", None)) for each in parts}


def add_extra_states(model: Module, has_tes_shape: bool) -> None:
    """TE's norms and attention have an `_extra_state`, and load no checkpoint without that key."""
    norms = ("layernorm", "enorm", "hnorm") if has_tes_shape else _NORMS_OF_THEIR_OWN
    for name, module in model.named_modules():
        is_norm = name.endswith(norms) and any(True for _ in module.parameters())
        is_attention = has_tes_shape and name.endswith("core_attention")
        if (is_norm or is_attention) and type(module).get_extra_state is Module.get_extra_state:
            module._register_state_dict_hook(partial(_add_key, has_tes_shape))


def _add_key(always: bool, module: Module, state: dict, prefix: str, metadata: object) -> None:
    # A distributed checkpoint asks the module itself. A whole model of the local spec must keep
    # stock's keys, because `load_state_dict` takes no others.
    if always or not prefix:
        state[prefix + _EXTRA_STATE] = None
