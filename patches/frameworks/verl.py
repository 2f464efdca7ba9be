"""Patches verl's Megatron engine and its checkpoints."""

from __future__ import annotations

import pkgutil
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import torch
from megatron.core.models.gpt.gpt_model import GPTModel
from megatron.core.utils import unwrap_model
from torch import Tensor
from torch.nn import Module

from mindspeed_tp import environment
from mindspeed_tp.layout import refusals
from mindspeed_tp_patches.engine import Call, patch, temporary
from mindspeed_tp_patches.engine.versions import ROUTER_TAKES_A_PADDING_MASK
from mindspeed_tp_patches.frameworks import routers
from mindspeed_tp_patches.policy import modules

ENGINE = "verl.workers.engine.megatron.transformer_impl:MegatronEngine"
CHECKPOINTS = "verl.utils.checkpoint.megatron_checkpoint_manager"
MANAGER = f"{CHECKPOINTS}:MegatronCheckpointManager"
PACKING = "verl.models.mcore.util"
PADDING = "It pads each sequence by the TP size, and the routers count that padding."


@patch(
    f"{MANAGER}._build_sharded_state_dict_metadata",
    reason="By default the optimizer's state loads only at the TP size that saved it.",
)
def choose_format(call: Call, manager: Any) -> dict[str, object]:
    """Chooses the reshardable format. Loading follows the format that a checkpoint records."""
    if modules.reasons_in(*manager.model):
        options = getattr(manager.config, manager.role, manager.config).megatron
        options.dist_ckpt_optim_fully_reshardable = True
    return call()


@patch(f"{MANAGER}.load_checkpoint", reason="It needs a random state for each of the new ranks.")
def load_checkpoint(call: Call, manager: Any, local_path: str) -> None:
    """As in Megatron, a run at another TP or pipeline size keeps its own random state."""
    if not manager.should_load_extra or not _has_other_ranks_states(manager, local_path):
        return call()
    environment.warn_once_per_job(
        "mindspeed-tp does not load the random state, which was saved at another TP or PP size."
    )
    contents = [each for each in manager.checkpoint_load_contents if each != "extra"]
    with temporary.attributes(manager, checkpoint_load_contents=contents):
        return call()


def _has_other_ranks_states(manager: Any, root: str) -> bool:
    from mindspeed_tp.checkpoint.torch_dist import read_metadata

    if manager.use_megatron_fsdp or not Path(root).is_dir():
        return False
    folder = Path(pkgutil.resolve_name(f"{CHECKPOINTS}:get_extra_dist_checkpoint_path")(root))
    if not (folder / ".metadata").is_file():
        return False
    return manager.get_rng_state().unique_key not in read_metadata(folder).state_dict_metadata


#: In a step whose routers count tokens: the `[batch, tokens]` padding mask, once it is known.
_padding: ContextVar[list[Tensor] | None] = ContextVar("padding", default=None)


@patch(f"{ENGINE}WithValueHead.forward_step", releases=ROUTER_TAKES_A_PADDING_MASK, reason=PADDING)
@patch(f"{ENGINE}WithLMHead.forward_step", releases=ROUTER_TAKES_A_PADDING_MASK, reason=PADDING)
def mask_padding(call: Call, engine: Any, model: Module) -> object:
    gpt = unwrap_model(model)
    if not (isinstance(gpt, GPTModel) and gpt.training and routers.count_tokens(gpt.config)):
        return call()
    masks: list[Tensor] = []

    def add_mask(decoder: Module, args: tuple, options: dict) -> None:
        if options.get("padding_mask") is None:
            options["padding_mask"] = routers.own_tokens(masks[0], gpt.config, gpt.pg_collection.tp)

    token = _padding.set(masks)
    try:
        with gpt.decoder.register_forward_pre_hook(add_mask, with_kwargs=True):
            return call()
    finally:
        _padding.reset(token)


@patch(f"{PACKING}:preprocess_bshd_engine", releases=ROUTER_TAKES_A_PADDING_MASK, reason=PADDING)
@patch(f"{PACKING}:preprocess_thd_engine", releases=ROUTER_TAKES_A_PADDING_MASK, reason=PADDING)
def find_padding(call: Call, input_ids: Tensor) -> object:
    """Finds the padding on a step's first call, by packing ones: only padding stays zero."""
    if (masks := _padding.get()) is not None and not masks:
        masks.append(call(input_ids=torch.ones_like(input_ids), pre_process=True)[0] == 0)
    return call()


@patch(
    "verl.workers.engine.megatron.delta_export:build_export_index",
    reason="It works out where a rank's values belong from equal shards.",
)
def export_changes(call: Call, megatron_model: list[Module]) -> object:
    if reasons := modules.reasons_in(*megatron_model):
        raise refusals.refusal("shard_export", reasons)
    return call()
