"""Helps a framework export experts that do not divide the expert-parallel size.

Each framework has all ranks send their n-th expert at once, which needs equal counts. So it is told
that there is no expert parallelism, and the ranks fetch each expert from its owner instead.
"""

from __future__ import annotations

import re

import torch
import torch.distributed as dist
from megatron.core.transformer import TransformerConfig
from megatron.core.utils import unwrap_model
from torch import Tensor
from torch.nn import Module

from mindspeed_tp.layers import quantized
from mindspeed_tp.layout import Split
from mindspeed_tp_patches.policy import modules
from mindspeed_tp_patches.shards.expert_counts import uneven_counts

_NAME = re.compile(r"(.*\.experts\.(?:local_experts\.|linear_fc\d\.\D*(?:weight|bias)))(\d+)(.*)")


def counts_in(models: Module | list[Module]) -> Split | None:
    """Returns each expert-parallel rank's number of experts, if those differ."""
    chunks = unwrap_model(models if isinstance(models, list) else [models])
    return uneven_counts(modules.decision_in(*chunks))


def counts_of(config: TransformerConfig) -> Split | None:
    """Like `counts_in`, where only the config is at hand."""
    experts, ranks = config.num_moe_experts or 0, config.expert_model_parallel_size
    return Split.balanced(experts, ranks) if experts % ranks else None


def number_in(name: str) -> int | None:
    """Returns the number of the expert whose parameter has this name, if it is an expert's."""
    found = _NAME.fullmatch(name)
    return int(found[2]) if found else None


def renumbered(name: str, number: int) -> str:
    """Returns the name of the same parameter in another expert. Other names stay as they are."""
    return _NAME.sub(rf"\g<1>{number}\3", name)


def fetched(own: Tensor, number: int, counts: Split, group: dist.ProcessGroup) -> Tensor:
    """Returns a shard of expert `number`. Its owner gives that as `own`, the others any alike."""
    owner = next(rank for rank in range(counts.ranks) if number in counts.rows(rank))
    shard = quantized.plain(own).detach().cuda()
    shard = shard.contiguous() if owner == group.rank() else torch.empty_like(shard)
    dist.broadcast(shard, group_src=owner, group=group)
    return shard
