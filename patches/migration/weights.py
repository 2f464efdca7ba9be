"""The former names and cuts, in `load_state_dict`."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakSet

from megatron.core.transformer.transformer_layer import TransformerLayer
from torch.nn import Module

from mindspeed_tp_patches.migration import aliases, names, vocabulary

#: An optimizer from `torch.optim` knows only its parameters, and finds their model here.
models: WeakSet[Module] = WeakSet()


@dataclass
class History:
    """Kept on a model in TE's shape, as `tp_history`."""

    #: Whether 0.1.0 built this model with the former names. Where not, TE's own layers served.
    had_former_names: bool
    #: Whether the weights that were loaded last came from TE's own layers. Only an optimizer of
    #: those can be in today's order with no mark.
    loaded_from_te: bool
    #: Whether those weights had the former names. None if there were none, or if they came from a
    #: distributed checkpoint, which has today's names whichever spec saved it.
    loaded_former_names: bool | None = None


def take_former_cut(model: Module) -> None:
    """For a `LanguageModule` whose `vocabulary_cut` has just been set."""
    models.add(model)
    if vocabulary.uneven_split(model):
        model._register_state_dict_hook(vocabulary.note_version)
        model._register_load_state_dict_pre_hook(vocabulary.move_rows, with_module=True)


def take_former_names(model: Module, had_them: bool) -> None:
    models.add(model)
    has_tes_shape = names.has_tes_shape(model)
    if has_tes_shape or had_them:
        model.register_load_state_dict_post_hook(_excuse_extra_states)
    if not has_tes_shape:
        return
    vars(model)["tp_history"] = history = History(
        had_them, not had_them, None if had_them else False
    )
    for _, layer in names.layers_of(model):
        layer._register_load_state_dict_pre_hook(partial(_rename, history), with_module=True)
        layer.register_load_state_dict_post_hook(_excuse_extra_states)
        if had_them:
            aliases.add_to(layer)


def _rename(
    history: History, layer: TransformerLayer, state: dict, prefix: str, metadata: dict, *_: object
) -> None:
    # The local layers store None there, also in a distributed checkpoint, which has today's keys.
    if (extra := f"{prefix}self_attention.linear_proj._extra_state") in state:
        history.loaded_from_te = state[extra] is not None
    renamed = {prefix + former: prefix + now for former, now in names.renamed(layer).items()}
    if not state.keys().isdisjoint(renamed.values()):
        # Only a `state_dict()` has metadata.
        is_known = history.loaded_from_te or "version" in metadata
        history.loaded_former_names = False if is_known else None
    for former, now in renamed.items():
        if former in state and now not in state:
            state[now] = state.pop(former)
            history.loaded_from_te, history.loaded_former_names = False, True
    for name, shards in names.formerly_split(layer).items():
        if (saved := state.get(prefix + name)) is not None and len(saved) == shards.own_rows:
            state[prefix + name] = shards.gather(saved)
            history.loaded_from_te, history.loaded_former_names = False, True


def _excuse_extra_states(module: Module, keys: Any) -> None:
    """Which modules have one depends on whose they are. It holds only FP8's running scales."""
    for listed in (keys.missing_keys, keys.unexpected_keys):
        listed[:] = [key for key in listed if "_extra_state" not in key]
