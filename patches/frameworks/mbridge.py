"""Patches mbridge, which verl can use instead of Megatron-Bridge to load and export."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from megatron.core.utils import unwrap_model
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.nn import Module

from mindspeed_tp import sharding
from mindspeed_tp.layers import parameters
from mindspeed_tp.layout import Split, axes
from mindspeed_tp_patches.engine import Call, patch
from mindspeed_tp_patches.frameworks import experts
from mindspeed_tp_patches.policy import modules

BRIDGE = "mbridge.core.bridge"
_VOCABULARY = ("lm_head.weight", "model.embed_tokens.weight")


@patch(f"{BRIDGE}:Bridge.load_weights", reason="It scatters equal shards.")
@torch.no_grad()
def load_weights(call: Call, bridge: Any, models: list[Module], weights_path: str) -> None:
    """Has every rank read one whole tensor at a time, and keep its own shard."""
    if not modules.reasons_in(*models):
        return call()
    files = bridge.safetensor_io = bridge._get_safetensor_io(weights_path)
    for model in models:
        state = model.state_dict()
        for name, in_whole_model in _global_names(bridge, model).items():
            if "_extra_state" in name:
                continue
            own, sources = state[name], bridge._weight_name_mapping_mcore_to_hf(in_whole_model)
            is_split = parameters.spec_of(own) is not None
            if not is_split and len(own) == 1 and _is_a_new_value_head(sources[0], files):
                continue
            whole = bridge._weight_to_mcore_format(name, [*map(files.load_one_hf_weight, sources)])
            if not is_split and whole.shape != own.shape:
                raise ValueError(f"{name} is {tuple(own.shape)}, but {tuple(whole.shape)} on disk.")
            own.copy_(sharding.shard(own, whole) if is_split else whole)
    return None


def _global_names(bridge: Any, model: Module) -> dict[str, str]:
    counts = experts.counts_in(model)
    names = bridge._weight_name_mapping_mcore_local_to_global(model, consider_ep=not counts)
    first = counts.starts[bridge.mpu.ep_rank] if counts else 0
    return {
        local: experts.renumbered(name, first + (experts.number_in(name) or 0))
        for local, name in names.items()
    }


def _is_a_new_value_head(source: str, files: Any) -> bool:
    """Returns whether `source` is a language model's head, which a value head cannot load."""
    return source in _VOCABULARY and (
        source not in files.index or len(files.load_one_hf_weight(source)) > 1
    )


@patch(f"{BRIDGE}:broadcast_from_megatron_pp", only_here=True, reason="Its caller gathers evenly.")
def gather_before_broadcast(call: Call, tensor: Tensor | Callable[[], Tensor] | None) -> Tensor:
    """Gathers an uneven shard. The result is not marked as split, so mbridge leaves it alone."""
    if callable(tensor):
        return call(tensor=tensor())
    if tensor is not None and (spec := parameters.spec_of(tensor)) and not spec.is_stock:
        return call(tensor=spec.gather(tensor))
    return call()


@patch(f"{BRIDGE}:Bridge.export_weights", reason="It gathers experts, split or not.")
def export_weights(call: Call, bridge: Any, models: list[Module]) -> Iterator[tuple[str, Tensor]]:
    decision = modules.decision_in(*models)
    if not (decision and decision.shape.experts and decision.uses_unaligned(axes.EXPERTS)):
        return call()
    of_whole_experts = copy.copy(bridge)
    of_whole_experts.mpu = replace(bridge.mpu, etp_size=1)
    if (counts := experts.counts_in(models)) is None:
        return call.original(of_whole_experts, models)
    of_whole_experts.mpu.ep_size = 1
    of_whole_experts._weight_name_mapping_mcore_local_to_global = lambda model, **_: model.names
    return call.original(of_whole_experts, [_WithAllExperts(bridge, m, counts) for m in models])


class _WithAllExperts:
    """What an export reads of a model. Each expert's weight is a function that fetches it whole."""

    def __init__(self, bridge: Any, model: Module, counts: Split) -> None:
        model, group = unwrap_model(model), bridge.mpu.ep_group
        self.state_dict, self._weights = model.state_dict, dict[str, object]()
        self.names = bridge._weight_name_mapping_mcore_local_to_global(model, consider_ep=False)
        own = counts.rows(group.rank())
        for name, weight in model.named_parameters():
            if experts.number_in(name) is None:
                self._weights[name] = weight
            for number in range(counts.total) if experts.number_in(name) == 0 else ():
                local = experts.renumbered(name, own.index(number) if number in own else 0)
                whole = partial(_whole_expert, model.get_parameter(local), number, counts, group)
                self._weights[experts.renumbered(name, number)] = whole
                self.names[experts.renumbered(name, number)] = experts.renumbered(
                    self.names[name], number
                )

    def named_parameters(self) -> Iterable[tuple[str, object]]:
        return self._weights.items()


def _whole_expert(alike: Tensor, number: int, counts: Split, group: ProcessGroup) -> Tensor:
    return sharding.gather(alike, experts.fetched(alike, number, counts, group))
