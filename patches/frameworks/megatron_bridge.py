"""Patches Megatron-Bridge's start-up, and the gathers and scatters of its mappings."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import Module

from mindspeed_tp import environment
from mindspeed_tp.backends import current_backend
from mindspeed_tp.errors import UnsupportedError
from mindspeed_tp.layers import parameters
from mindspeed_tp.layers.sharded import config_with
from mindspeed_tp.layout import refusals
from mindspeed_tp.layout.alternatives import round_up
from mindspeed_tp.layout.reasons import Reasons
from mindspeed_tp.sharding.factors import WholeFactor
from mindspeed_tp_patches.engine import Call, frameworks, patch
from mindspeed_tp_patches.formats import resharding
from mindspeed_tp_patches.policy import decisions, modules

MAPPINGS = "megatron.bridge.models.conversion.param_mapping"
MAPPING = f"{MAPPINGS}:MegatronParamMapping"
START = "megatron.bridge.training.initialize"
#: Stands for the spec of a replicated parameter that the mapping believes to be split.
WHOLE = "whole"


@patch(
    f"{START}:initialize_megatron",
    reason="It sets up options that need equal tokens. On a CPU, it asserts on CUDA.",
)
def initialize(call: Call, cfg: Any, allow_no_cuda: bool) -> object:
    # The model's config may wrap Megatron's, or be one.
    decisions.expect_sequence(getattr(cfg.model, "transformer", cfg.model), cfg.model.seq_length)
    return call(allow_no_cuda=allow_no_cuda or current_backend().is_host)


@patch(
    "megatron.bridge.training.utils.log_utils:setup_logging",
    reason="By default it drops all warnings, and so the lines that say what the plugin replaces.",
)
def keep_our_log(call: Call) -> None:
    filters = list(environment.logger.filters)
    call()
    environment.logger.filters = filters


@patch(f"{START}:_warmup_jit_function", reason="It halves a rank's FFN width, which may be odd.")
def warm_up(call: Call, model_config: Any) -> None:
    width = round_up(model_config.ffn_hidden_size, 2 * model_config.tensor_model_parallel_size)
    call(model_config=config_with(model_config, ffn_hidden_size=width))


@patch(
    "megatron.bridge.training.checkpointing:save_checkpoint",
    reason="By default the optimizer's state loads only at the TP size that saved it.",
)
def save_checkpoint(call: Call, state: Any, model: list[Module]) -> None:
    options = state.cfg.checkpoint
    # Local checkpoints take per-rank formats only.
    if options.non_persistent_ckpt_type != "local" and modules.reasons_in(*model):
        options.dist_ckpt_optim_fully_reshardable = True
    call()


@patch(
    "megatron.bridge.training.checkpointing:_load_checkpoint_from_path",
    reason="It refuses the optimizer's default format at another TP or PP size.",
)
def load_checkpoint(call: Call) -> object:
    with resharding.allowed_in("megatron.bridge.training.checkpointing"):
        return call()


@patch(f"{MAPPINGS}:AutoMapping._detect_parallelism_type", reason="It goes by the class's name.")
def kind_of_layer(call: Call, mapping: Any, module: Module) -> str:
    spec = parameters.weight_spec(module)
    if spec is None or spec.is_stock:
        return "replicated" if type(module).__name__ == "ReplicatedLinear" else call()
    if ".layer_norm_" in mapping.megatron_param:
        return "replicated"
    return "row" if spec.dim else "column"


@patch(f"{MAPPING}.broadcast_from_pp_rank", reason="Other stages get a shard, but not its spec.")
def send_spec(call: Call, mapping: Any, tensor: Tensor | None, cache_key: str | None) -> object:
    """Stores an adapter's spec on the mapping, for `gather`. Every export calls this first."""
    result = call()
    if result is not None and mapping.tp_size > 1:
        spec = None if tensor is None else (_portable_spec(tensor),)
        if mapping.pp_size > 1:
            spec = mapping.broadcast_obj_from_pp_rank(spec, cache_key and f"spec of {cache_key}")
        mapping.mindspeed_tp_spec = spec and spec[0]
    return result


def _portable_spec(tensor: Tensor) -> object:
    owner = parameters.owner_of(tensor)
    if owner and isinstance(owner[0], WholeFactor):
        return WHOLE
    spec = parameters.uneven_spec_of(tensor) if owner else None
    return spec and replace(spec, group=None)  # It may travel to other stages.


@patch(f"{MAPPING}.gather_from_tp_ranks", reason="It gathers equal shards.")
def gather(call: Call, mapping: Any, tensor: Tensor) -> list[Tensor]:
    """Returns the whole tensor as a list of one shard, which the caller's concatenation keeps."""
    spec = getattr(mapping, "mindspeed_tp_spec", None)
    if spec is None:
        _require_equal_shards(mapping, tensor.shape)
        return call()
    if spec == WHOLE:
        return [tensor]
    spec = replace(spec, group=mapping.tp_group)
    if tensor.size(spec.dim) != spec.own_size:
        raise _unknown_mapping(mapping)
    return [spec.gather(tensor)]


@patch(f"{MAPPING}.scatter_to_tp_ranks", reason="Refuses the other mappings on uneven shards.")
def scatter(call: Call, mapping: Any, output_shape: torch.Size) -> Tensor:
    _require_equal_shards(mapping, output_shape)
    return call()


def _require_equal_shards(mapping: Any, shape: torch.Size) -> None:
    if frameworks.progress.has_unaligned_model and mapping.tp_size > 1:
        shapes: list[object] = [None] * mapping.tp_size
        dist.all_gather_object(shapes, tuple(shape), group=mapping.tp_group)
        if len(set(shapes)) > 1:
            raise _unknown_mapping(mapping)


def _unknown_mapping(mapping: Any) -> UnsupportedError:
    return UnsupportedError(
        f"Megatron-Bridge's {type(mapping).__name__} needs equal shards of "
        f"{mapping.megatron_param} for this, such as for a quantised export. Convert at a TP size "
        "that divides the model."
    )


@patch(
    f"{MAPPING}.local_hf_params",
    if_present=True,
    reason="It describes a rank's weights as equal shards.",
)
def export_shards(call: Call, mapping: Any, megatron_module: Module) -> object:
    if spec := parameters.unless_stock(parameters.weight_spec(megatron_module)):
        raise refusals.refusal("shard_export", Reasons.of_shards(spec.split))
    return call()
