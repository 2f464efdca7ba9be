"""Patches Megatron-Bridge's mappings between Hugging Face's weights and Megatron's."""

from __future__ import annotations

import pkgutil
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module

from mindspeed_tp import environment, sharding
from mindspeed_tp.backends import current_backend
from mindspeed_tp.errors import UnsupportedError
from mindspeed_tp.layers import parameters
from mindspeed_tp.layers.sharded import config_with
from mindspeed_tp.layout import refusals
from mindspeed_tp.layout.alternatives import round_up
from mindspeed_tp.layout.reasons import Reasons
from mindspeed_tp.sharding.factors import WholeFactor
from mindspeed_tp_patches.engine import Call, frameworks, patch
from mindspeed_tp_patches.policy import decisions, modules

MAPPINGS = "megatron.bridge.models.conversion.param_mapping"
MAPPING = f"{MAPPINGS}:MegatronParamMapping"
START = "megatron.bridge.training.initialize"
SPLITS = "It splits weights into equal shards."
_VOCABULARY = ("embedding.word_embeddings.weight", "output_layer.weight", "output_layer.bias")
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


@patch(f"{MAPPINGS}:AutoMapping._detect_parallelism_type", reason="It goes by the class's name.")
def kind_of_layer(call: Call, mapping: Any, module: Module) -> str:
    spec = parameters.weight_spec(module)
    if spec is None or spec.is_stock:
        return "replicated" if type(module).__name__ == "ReplicatedLinear" else call()
    if ".layer_norm_" in mapping.megatron_param:
        return "replicated"
    return "row" if spec.dim else "column"


def _parameter_of(mapping: Any, module: Module) -> Tensor | None:
    """Returns the mapping's parameter if it is an uneven shard. For experts, that of the first."""
    name = mapping._normalize_expert_param_name(mapping.megatron_param).rpartition(".")[2]
    uneven = parameters.unless_stock(parameters.specs_of(module).get(name))
    return getattr(module, name) if uneven else None


def _from_first_rank(mapping: Any, whole: Tensor | None, parameter: Tensor) -> Tensor:
    """Broadcasts `whole` from TP rank 0, the only rank that is sure to have it."""
    is_first, shapes = mapping.tp_rank == 0, [None if whole is None else whole.shape]
    dist.broadcast_object_list(shapes, group_src=0, group=mapping.tp_group)
    if shapes[0] is None:
        raise ValueError(f"The first rank has no weights for {mapping.megatron_param}.")
    placing: dict[str, Any] = {"dtype": parameter.dtype, "device": torch.cuda.current_device()}
    if is_first and whole is not None:
        whole = whole.to(**placing).contiguous()
    else:
        whole = torch.empty(shapes[0], **placing)
    dist.broadcast(whole, group_src=0, group=mapping.tp_group)
    return whole


@patch(f"{MAPPINGS}:RowParallelMapping.hf_to_megatron", reason=SPLITS)
@patch(f"{MAPPINGS}:ColumnParallelMapping.hf_to_megatron", reason=SPLITS)
def load(call: Call, mapping: Any, hf_weights: Tensor | None, megatron_module: Module) -> Tensor:
    parameter = _parameter_of(mapping, megatron_module)
    if parameter is None or (spec := parameters.spec_of(parameter)) is None:
        return call()
    whole, shape = _from_first_rank(mapping, hf_weights, parameter), spec.whole_shape(parameter)
    if mapping.megatron_param.endswith(_VOCABULARY) and len(whole) < shape[0]:
        whole = F.pad(whole, (0, 0) * (whole.dim() - 1) + (0, shape[0] - len(whole)))
    elif spec.dim == 1 and whole.shape != shape and whole.shape[::-1] == shape:
        whole = whole.t()  # as some models store their experts
    return sharding.shard(parameter, whole)


@patch(f"{MAPPINGS}:GatedMLPMapping.hf_to_megatron", reason=SPLITS)
def load_gated(
    call: Call, mapping: Any, hf_weights: dict[str, Tensor], megatron_module: Module
) -> Tensor:
    parameter = _parameter_of(mapping, megatron_module)
    if parameter is None:
        return call()
    whole = torch.cat([hf_weights["gate"], hf_weights["up"]]) if mapping.tp_rank == 0 else None
    return sharding.shard(parameter, _from_first_rank(mapping, whole, parameter))


@patch(
    f"{MAPPINGS}:FusedGatedExpertMapping.hf_to_megatron",
    reason="It takes an expert's width to be a shard's times the TP size.",
)
def load_stacked_experts(
    call: Call, mapping: Any, hf_weights: Tensor, megatron_module: Module
) -> Tensor:
    parameter = _parameter_of(mapping, megatron_module)
    if parameter is None or (spec := parameters.spec_of(parameter)) is None:
        return call()
    number = pkgutil.resolve_name(f"{MAPPINGS}:extract_expert_number_from_param")
    align = pkgutil.resolve_name(f"{MAPPINGS}:_align_expert_weight_to_shape")
    whole = hf_weights[number(mapping.megatron_param)] if hf_weights.dim() >= 3 else hf_weights
    rows, columns = spec.whole_shape(parameter)
    if whole.dim() == 3:  # gate and up
        whole = torch.cat([align(half, (rows // 2, columns), "gate or up") for half in whole])
    return sharding.shard(parameter, align(whole, (rows, columns), "gate_up")).to(parameter)


@patch(f"{MAPPING}.broadcast_from_pp_rank", reason="Other stages get a shard, but not its spec.")
def send_spec(call: Call, mapping: Any, tensor: Tensor | None, cache_key: str | None) -> object:
    """Stores the tensor's spec on the mapping, for `gather`. Every export calls this first."""
    result = call()
    if result is not None:
        spec = None if tensor is None else (_portable_spec(tensor),)
        if mapping.pp_size > 1:
            spec = mapping.broadcast_obj_from_pp_rank(spec, cache_key and f"spec of {cache_key}")
        mapping.mindspeed_tp_spec = spec and spec[0]
    return result


def _portable_spec(tensor: Tensor) -> object:
    owner = parameters.owner_of(tensor)
    if owner and isinstance(owner[0], WholeFactor):
        return WHOLE
    spec = parameters.unless_stock(parameters.spec_of(tensor)) if owner else None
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


@patch(f"{MAPPING}.local_hf_params", reason="It describes a rank's weights as equal shards.")
def export_shards(call: Call, mapping: Any, megatron_module: Module) -> object:
    if spec := parameters.unless_stock(parameters.weight_spec(megatron_module)):
        raise refusals.refusal("shard_export", Reasons.of_shards(spec.split))
    return call()
