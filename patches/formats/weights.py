"""Hooks of `state_dict` and `load_state_dict` that mark and detect the format of the weights."""

from __future__ import annotations

from functools import partial
from typing import Any

from megatron.core.transformer.transformer_layer import TransformerLayer
from torch.nn import Module

from mindspeed_tp.layers.state import decision_of
from mindspeed_tp.layout import Split, version_1
from mindspeed_tp.layout.planner import LAYOUT_VERSION
from mindspeed_tp.layout.record import VERSION_KEY
from mindspeed_tp_patches.policy.model_state import LoadedWeights, model_state


def has_te_shape(model: Any) -> bool:
    """Whether the model has TE's fused norms, grouped experts or whole down-projections."""
    has_peers = model.config.tensor_model_parallel_size > 1
    for name, parameter in model.named_parameters():
        is_whole = not getattr(parameter, "tensor_model_parallel", False)
        if name.endswith((".layer_norm_weight", ".linear_fc1.weight0")) or (
            name.endswith("_down_proj.weight") and is_whole and has_peers
        ):
            return True
    return False


def add_load_hooks(model: Module, has_te_shape: bool, is_ours: bool) -> None:
    """Lets a model with TE's spec load the local spec's weights. `is_ours`: not TE's own layers."""
    if has_te_shape or is_ours:
        model.register_load_state_dict_post_hook(_ignore_extra_states)
    if not has_te_shape:
        return
    loaded = LoadedWeights(is_ours, from_te=not is_ours, had_local_names=None if is_ours else False)
    model_state(model).loaded_weights = loaded
    for layer in model.modules():
        if isinstance(layer, TransformerLayer):
            layer.register_load_state_dict_pre_hook(partial(_check_names, loaded))
            layer.register_load_state_dict_post_hook(_ignore_extra_states)


def _check_names(
    loaded: LoadedWeights, layer: Module, state: dict, prefix: str, metadata: dict, *_: object
) -> None:
    # Local layers store None as extra state, even in a distributed checkpoint with TE's keys.
    if (extra := f"{prefix}self_attention.linear_proj._extra_state") in state:
        loaded.from_te = state[extra] is not None
    shapes = {prefix + name: parameter.shape for name, parameter in layer.named_parameters()}
    fitting = [key for key in shapes if getattr(state.get(key), "shape", None) == shapes[key]]
    if any(".layer_norm_" in key or ".experts.linear_fc" in key for key in fitting):
        is_known = loaded.from_te or "version" in metadata  # Only a `state_dict()` has metadata.
        loaded.had_local_names = False if is_known else None
    if len(fitting) < len(shapes):
        from mindspeed_tp_patches.migration import names

        if names.weights_to_te_shape(layer, state, prefix):
            loaded.from_te, loaded.had_local_names = False, True


def _ignore_extra_states(module: Module, keys: Any) -> None:
    """Ignores missing or unexpected extra states, which hold only TE's FP8 scales."""
    for listed in (keys.missing_keys, keys.unexpected_keys):
        listed[:] = [key for key in listed if "_extra_state" not in key]


def add_version_hooks(model: Module, split: Split) -> None:
    """Marks saved weights with the layout version, and migrates those of version 1 on loading."""
    if not split.even:
        model._register_state_dict_hook(_add_version)
        model.register_load_state_dict_pre_hook(partial(_check_version, split))


def _add_version(model: Module, state: dict, prefix: str, metadata: dict[str, Any]) -> None:
    metadata[VERSION_KEY] = LAYOUT_VERSION


def _check_version(
    split: Split, model: Module, state: dict, prefix: str, metadata: dict, *_: object
) -> None:
    if VERSION_KEY in metadata:
        return
    layout = decision.layout if (decision := decision_of(model)) else None
    others = set(version_1.vocabulary_splits(split, layout)) - {split}
    # A rank whose shard has the same size in both versions cannot tell them apart by itself.
    pairs = (pair for other in others for pair in zip(other.sizes, split.sizes, strict=True))
    stored = ((state.get(prefix + name), own.shape) for name, own in model.named_parameters())
    mismatches = (getattr(saved, "shape", shape) != shape for saved, shape in stored)
    if any(old == new for old, new in pairs) or any(mismatches):
        from mindspeed_tp_patches.migration import vocabulary

        vocabulary.reshard_weights(model, state, prefix)
