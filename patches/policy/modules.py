"""Finds things in a model that a user may have wrapped: its group, its parts, its decision."""

from __future__ import annotations

from typing import TypeVar

import torch
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.utils import get_tensor_model_parallel_group_if_none
from torch.distributed import ProcessGroup
from torch.nn import Module

from mindspeed_tp.layers.grouped import ShardedExperts
from mindspeed_tp.layers.sharded import ShardedLayer
from mindspeed_tp.layers.state import decision_of
from mindspeed_tp.layout.decision import Unaligned
from mindspeed_tp.layout.reasons import Reasons

T = TypeVar("T")


def tp_group(given: ProcessGroup | None, is_expert: bool = False) -> ProcessGroup | None:
    """Returns `given`, or else Megatron's TP group. Returns None without `torch.distributed`."""
    if given is not None or not torch.distributed.is_initialized():
        return given
    return get_tensor_model_parallel_group_if_none(None, is_expert=is_expert)


def tp_group_of(pg_collection: ProcessGroupCollection | None) -> ProcessGroup | None:
    return tp_group(getattr(pg_collection, "tp", None))


def first_in(module: Module, kind: type[T]) -> T | None:
    """Returns the first module of class `kind` in `module`, which may be `module` itself."""
    return next((part for part in module.modules() if isinstance(part, kind)), None)


def decision_in(*models: Module) -> Unaligned | None:
    """Returns the first decision for the unaligned layers that the models or their parts have."""
    parts = (part for model in models for part in model.modules())
    return next(filter(None, map(decision_of, parts)), None)


def reasons_in(*models: Module) -> Reasons | None:
    """Returns why the models have unaligned layers, or None if they have only stock's."""
    for module in (module for model in models for module in model.modules()):
        if decision := decision_of(module):
            return decision.reasons
        # Grouped experts also run among stock's layers. Otherwise their MoE layer has a decision.
        if isinstance(module, ShardedLayer) and not isinstance(module, ShardedExperts):
            return Reasons.of_shards(module.shard_spec.split)
    return None
