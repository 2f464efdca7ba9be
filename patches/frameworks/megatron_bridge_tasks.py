"""Has Megatron-Bridge convert an uneven parameter as it would on one rank.

It makes a task for each parameter, whose mapping also splits or gathers equal shards. Here that
mapping gets a group of one rank and the whole tensor, so any family's mappings work unchanged.
"""

from __future__ import annotations

import pkgutil
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module, Parameter

from mindspeed_tp.layers import parameters, quantized
from mindspeed_tp.layers.one_rank import ONE_RANK
from mindspeed_tp.layout import refusals
from mindspeed_tp.layout.reasons import Reasons
from mindspeed_tp_patches.engine import Call, patch, temporary
from mindspeed_tp_patches.frameworks import experts
from mindspeed_tp_patches.policy import modules
from mindspeed_tp_patches.shards.expert_counts import NUMBERING

MODULE = "megatron.bridge.models.conversion.model_bridge"
BRIDGE = f"{MODULE}:MegatronModelBridge"
_VOCABULARY = ("embedding.word_embeddings.weight", "output_layer.weight", "output_layer.bias")


@patch(f"{MODULE}:_megatron_local_name_to_global", reason=NUMBERING)
def global_name(call: Call, models: list[Module], config: Any, param_name: str) -> str:
    name = call()
    local = experts.number_in(param_name)
    if local is None or (counts := experts.counts_of(config)) is None:
        return name
    group = pkgutil.resolve_name(f"{MODULE}:_get_ep_group")(models)
    return experts.renumbered(name, counts.starts[group.rank()] + local)


@patch(
    f"{BRIDGE}._megatron_global_param_names_all_pp_ranks",
    reason="All expert-parallel ranks must have equally many tasks.",
)
def name_all_experts(call: Call, bridge: object, megatron_model: list[Module]) -> list[str]:
    """Lists other ranks' experts too, as it does the parameters of other pipeline stages."""
    names = call()
    if (counts := experts.counts_in(megatron_model)) is None:
        return names
    numbers = range(counts.total)
    of_all = {experts.renumbered(name, number) for name in names for number in numbers}
    return sorted(sorted(of_all), key=pkgutil.resolve_name(f"{MODULE}:extract_sort_key"))


@patch(f"{BRIDGE}.build_conversion_tasks", reason="Its mappings split and gather equal shards.")
def convert_whole(call: Call, bridge: object, megatron_model: list[Module]) -> list[Any]:
    tasks = call()
    chunks = megatron_model if isinstance(megatron_model, list) else [megatron_model]
    if not (tasks and modules.reasons_in(*chunks)):
        return tasks
    # The stages that lack a parameter take part in its export, so they must know of it too.
    stages = tasks[0].mapping.pp_group
    by_stage: list[Any] = [None] * stages.size()
    own = {_of_any_expert(task) for task in tasks if _is_ours(task.param_weight)}
    dist.all_gather_object(by_stage, own, group=stages)
    on_this_stage = {_of_any_expert(task): task for task in tasks if task.param_weight is not None}
    counts = experts.counts_in(megatron_model)
    for index, task in enumerate(tasks):
        mapping, alike = task.mapping, on_this_stage.get(_of_any_expert(task))
        if any(_of_any_expert(task) in names for names in by_stage):
            _set_groups(mapping, _tp_group=ONE_RANK, _etp_group=ONE_RANK)
            mapping.hf_to_megatron = partial(_load, mapping.hf_to_megatron, task)
            mapping.megatron_to_hf = partial(_export, mapping.megatron_to_hf, alike)
        if counts and (number := experts.number_in(task.global_param_name)) is not None:
            fetch = partial(experts.fetched, number=number, counts=counts, group=mapping.ep_group)
            mapping.megatron_to_hf = partial(_export_expert, mapping.megatron_to_hf, alike, fetch)
            _set_groups(mapping, ep_group=ONE_RANK)
            # Stacked experts take their place from this name.
            tasks[index] = replace(task, param_name=task.global_param_name)
    return tasks


@patch(
    "megatron.bridge.models.conversion.param_mapping:AutoMapping._get_or_create_mapping",
    reason="The mapping that it makes takes the model's groups, and not its own.",
)
def pass_groups_on(call: Call, mapping: Any) -> object:
    made = call()
    _set_groups(made, **{n: getattr(mapping, n) for n in ("_tp_group", "_etp_group", "ep_group")})
    return made


def _of_any_expert(task: Any) -> str:
    return experts.renumbered(task.global_param_name, 0)


def _is_ours(weight: Tensor | None) -> bool:
    """Whether its layer has declared its shards, and they are not stock's."""
    owner = None if weight is None else parameters.owner_of(weight)
    if owner is None or not parameters.has_declared(owner[0]):
        return False
    return not any(spec.is_stock for spec in parameters.specs_of(owner[0]).values())


def _set_groups(mapping: Any, **groups: object) -> None:
    """Sets them on the mapping and on those that it delegates to."""
    vars(mapping).update(groups)
    for child in vars(mapping).values():
        if hasattr(child, "megatron_to_hf"):
            _set_groups(child, **groups)


def _load(convert: Callable[..., Tensor], task: Any, hf_weights: object, layer: Module) -> Tensor:
    """Returns this rank's shard. A mapping may read the layer's shapes, so it sees whole ones."""
    weight, specs = task.param_weight, parameters.specs_of(layer)
    spec = parameters.spec_of(weight)
    shapes = {
        name: Parameter(quantized.plain(own).new_zeros(()).expand(specs[name].whole_shape(own)))
        for name, own in layer.named_parameters(recurse=False)
        if name in specs
    }
    with temporary.attributes(layer, **shapes):
        whole = convert(hf_weights, layer)
    if spec is None or whole is None:
        return whole
    shape = spec.whole_shape(weight)
    if task.global_param_name.endswith(_VOCABULARY) and len(whole) < shape[0]:
        whole = F.pad(whole, (0, 0) * (whole.dim() - 1) + (0, shape[0] - len(whole)))
    elif spec.dim == 1 and whole.shape != shape and whole.shape[::-1] == shape:
        whole = whole.t()  # as some models store their experts
    if whole.shape != shape:
        raise ValueError(
            f"{task.global_param_name} is {tuple(shape)}, but {tuple(whole.shape)} on disk."
        )
    return spec.shard(whole)


def _export(export: Callable[..., dict], task: Any, own: Tensor | None, layer: Any) -> dict:
    """`own` is None on the other pipeline stages."""
    spec = None if own is None else parameters.spec_of(task.param_weight)
    return export(spec.gather(own) if spec and own is not None else own, layer)


def _export_expert(
    export: Callable[..., dict],
    alike: Any,
    fetch: Callable[[Tensor], Tensor],
    own: Tensor | None,
    layer: Any,
) -> dict:
    """`alike` is the task of one of this rank's experts, and None on the other stages."""
    if alike is None:
        return export(None, None)
    return export(fetch(alike.param_weight if own is None else own), alike.megatron_module)


@patch(
    f"{BRIDGE}._stream_weight_events_megatron_to_hf",
    if_present=True,
    reason="An export of one stage skips the tasks in which other ranks send their experts.",
)
def export_one_stage(
    call: Call, bridge: object, megatron_model: list[Module], current_pp_stage_only: bool = False
) -> object:
    if current_pp_stage_only and (counts := experts.counts_in(megatron_model)):
        raise refusals.refusal("shard_export", Reasons.of_shards(counts), "current_pp_stage_only")
    return call()
