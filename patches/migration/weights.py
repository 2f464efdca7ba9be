"""The former names, in `load_state_dict` and as attributes."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any

from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.transformer_layer import TransformerLayer
from torch.nn import Module, ModuleDict, ModuleList

from mindspeed_tp_patches.migration import names


@dataclass
class History:
    """Kept on a model in TE's shape, as `tp_history`."""

    #: Whether 0.1.0 built this model with the former names. Where not, TE's own layers served.
    had_former_names: bool
    #: Whether the weights that were loaded last had them. That tells the order of their optimizer.
    loaded_former_names: bool


class _Alias(Module):
    """Stands where a module stood whose parameters now belong to `owner`."""

    def __init__(self, owner: Module, attributes: dict[str, str]) -> None:
        super().__init__()
        vars(self)["moved"] = owner, attributes  # not as a child, which would list them twice

    def __getattr__(self, name: str) -> Any:
        owner, attributes = vars(self).get("moved", (None, {}))
        return getattr(owner, attributes[name]) if name in attributes else super().__getattr__(name)


class FusedIntoNextLinear(_Alias, IdentityOp):
    pass


class OneOfTheGroup(_Alias):
    pass


def take_former_names(model: Module, had_them: bool) -> None:
    has_tes_shape = names.has_tes_shape(model)
    if has_tes_shape or had_them:
        model.register_load_state_dict_post_hook(_excuse_extra_states)
    if not has_tes_shape:
        return
    vars(model)["tp_history"] = history = History(had_them, had_them)
    for _, layer in names.layers_of(model):
        layer._register_load_state_dict_pre_hook(partial(_rename, history), with_module=True)
        layer.register_load_state_dict_post_hook(_excuse_extra_states)
        if had_them:
            _add_aliases(layer)


def _rename(
    history: History, layer: TransformerLayer, state: dict, prefix: str, *_: object
) -> None:
    seen = set()
    for former, now in names.renamed(layer).items():
        if prefix + now in state:
            seen.add("now")
        elif prefix + former in state:
            state[prefix + now] = state.pop(prefix + former)
            seen.add("former")
    for name, shards in names.formerly_split(layer).items():
        if (saved := state.get(prefix + name)) is not None:
            seen.add("former" if len(saved) == shards.own_rows else "now")
            if len(saved) == shards.own_rows:
                state[prefix + name] = shards.gather(saved)
    if seen:
        history.loaded_former_names = "former" in seen


def _excuse_extra_states(module: Module, keys: Any) -> None:
    """Which modules have one depends on whose they are. It holds only FP8's running scales."""
    for listed in (keys.missing_keys, keys.unexpected_keys):
        listed[:] = [key for key in listed if "_extra_state" not in key]


def _add_aliases(layer: TransformerLayer) -> None:
    of_norm = {"weight": "layer_norm_weight", "bias": "layer_norm_bias", "eps": "eps"}
    for norm, linear in names.fused_norms(layer).items():
        parent, _, name = norm.rpartition(".")
        alias = FusedIntoNextLinear(layer.get_submodule(linear), of_norm)
        setattr(layer.get_submodule(parent), name, alias)
    if count := names.grouped_experts(layer):
        experts = layer.get_submodule(names.EXPERTS)
        vars(experts)["local_experts"] = ModuleList(_expert(experts, n) for n in range(count))


def _expert(experts: Module, number: int) -> Module:
    attributes = {kind: f"{kind}{number}" for kind in names.KINDS}
    return ModuleDict(
        {name: OneOfTheGroup(getattr(experts, name), attributes) for name in names.LINEARS}
    )
