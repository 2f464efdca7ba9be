"""Inspects a spec for Transformer Engine (TE), and adds the checkpoint keys that TE expects."""

from __future__ import annotations

from functools import partial
from typing import TypeAlias

from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules
from torch.nn import Module

from mindspeed_tp.layers.unfused_attention import LocalAttentionForTE
from mindspeed_tp.layout import options
from mindspeed_tp.layout.reasons import Reason
from mindspeed_tp_patches.policy.specs import class_in

#: The spec of a layer, or of a block of layers.
Spec: TypeAlias = ModuleSpec | TransformerBlockSubmodules

_EXTRA_STATE = "_extra_state"
# The local spec stores its other norms under the key of the next linear.
_STANDALONE_NORMS = ("final_layernorm", "q_layernorm", "k_layernorm")
_NORMS_OF_TE = ("layernorm", "enorm", "hnorm", "out_norm", "final_norm")


def has_local_attention(spec: Spec) -> bool:
    return not _core_attentions(spec).isdisjoint((DotProductAttention, LocalAttentionForTE))


def lacks_te(spec: Spec) -> bool:
    """Whether the script asked for TE's layers although TE is not installed."""
    return LocalAttentionForTE in _core_attentions(spec)


def preferred_by(spec: Spec) -> tuple[Reason, ...]:
    """Returns the reason to prefer the unaligned layers that a spec gives, if it gives one."""
    return options.those_that_hold({options.TE_SPEC: lacks_te(spec)})


def _core_attentions(spec: Spec) -> set[object]:
    specs = getattr(spec, "layer_specs", None) or [spec]
    layers = (getattr(each, "submodules", None) for each in specs)
    parts = (getattr(getattr(each, "self_attention", None), "submodules", None) for each in layers)
    return {class_in(getattr(each, "core_attention", None)) for each in parts}


def add_extra_states(model: Module, has_te_shape: bool) -> None:
    """Adds the `_extra_state` keys without which TE's norms and attention load no checkpoint."""
    norms = _NORMS_OF_TE if has_te_shape else _STANDALONE_NORMS
    for name, module in model.named_modules():
        is_norm = name.endswith(norms) and any(True for _ in module.parameters())
        is_attention = has_te_shape and name.endswith("core_attention")
        if (is_norm or is_attention) and type(module).get_extra_state is Module.get_extra_state:
            module._register_state_dict_hook(partial(_add_key, has_te_shape))


def _add_key(always: bool, module: Module, state: dict, prefix: str, metadata: object) -> None:
    # A distributed checkpoint calls this module's `state_dict` with no prefix. That of a whole
    # model of the local spec must keep stock's keys, because `load_state_dict` takes no others.
    if always or not prefix:
        state[prefix + _EXTRA_STATE] = None
