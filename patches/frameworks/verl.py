"""verl, and mbridge, through which it may load and export. Megatron-Bridge is its other way."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from mindspeed_tp import sharding
from mindspeed_tp.layers import holdings
from mindspeed_tp.layout import refusals
from mindspeed_tp_patches.engine import Call, patch
from mindspeed_tp_patches.policy import modules

BRIDGE = "mbridge.core.bridge"
_VOCABULARY = ("lm_head.weight", "model.embed_tokens.weight")


@patch(f"{BRIDGE}:Bridge.load_weights", reason="It scatters equal shards.")
@torch.no_grad()
def load_weights(call: Call, bridge: Any, models: list[Module], weights_path: str) -> None:
    """Every rank reads one tensor at a time, and keeps its own rows."""
    if not modules.cause_in(*models):
        return call()
    files = bridge.safetensor_io = bridge._get_safetensor_io(weights_path)
    for model in models:
        state = model.state_dict()
        names = bridge._weight_name_mapping_mcore_local_to_global(model)
        for name, in_whole_model in names.items():
            if "_extra_state" in name:
                continue
            own, sources = state[name], bridge._weight_name_mapping_mcore_to_hf(in_whole_model)
            is_split = holdings.of(own) is not None
            if not is_split and len(own) == 1 and _is_a_new_value_head(sources[0], files):
                continue
            whole = bridge._weight_to_mcore_format(name, [*map(files.load_one_hf_weight, sources)])
            if not is_split and whole.shape != own.shape:
                raise ValueError(f"{name} is {tuple(own.shape)}, but {tuple(whole.shape)} on disk.")
            own.copy_(sharding.shard(own, whole) if is_split else whole)
    return None


def _is_a_new_value_head(source: str, files: Any) -> bool:
    """A critic that starts from a language model finds no single row there."""
    return source in _VOCABULARY and (
        source not in files.index or len(files.load_one_hf_weight(source)) > 1
    )


@patch(f"{BRIDGE}:broadcast_from_megatron_pp", only_here=True, reason="Equal gathers follow it.")
def gather_before_broadcast(call: Call, tensor: Tensor | None) -> Tensor:
    """The whole tensor is not marked as split, so mbridge gathers it no further."""
    if tensor is not None and (holding := holdings.of(tensor)) and holding.unaligned:
        return call(tensor=holding.gather(tensor))
    return call()


@patch(f"{BRIDGE}:Bridge.export_weights", reason="It gathers experts, split or not.")
def export_weights(call: Call, bridge: Any, models: list[Module]) -> Iterator[tuple[str, Tensor]]:
    if not any((layout := modules.layout_in(each)) and layout.experts for each in models):
        return call()
    with_whole_experts = copy.copy(bridge)
    with_whole_experts.mpu = replace(bridge.mpu, etp_size=1)
    return call.original(with_whole_experts, models)


@patch(
    "verl.models.mcore.model_forward_fused:patch_fused_forward",
    reason="Its kernels start a rank's vocabulary at rank x the weight's rows.",
)
def use_fused_kernels(call: Call, model: Module) -> None:
    for decision in filter(None, map(modules.unaligned_decision, model.modules())):
        if decision.layout.vocabulary and not decision.layout.vocabulary.even:
            raise refusals.refusal("fused_log_probs", decision.cause)
    call()


@patch(
    "verl.workers.engine.megatron.delta_export:build_export_index",
    reason="It works out where a rank's values belong from equal shards.",
)
def export_changes(call: Call, megatron_model: list[Module]) -> object:
    if cause := modules.cause_in(*megatron_model):
        raise refusals.refusal("shard_export", cause)
    return call()
