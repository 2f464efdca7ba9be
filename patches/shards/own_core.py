"""Runs a user's or a framework's core attention on this rank's heads, however many.

It is built as on one rank, with the true config, and then told its number of heads. That is right
for code that treats all heads alike. Other code has to ask for its rank or for a collective, and is
refused when it does.
"""

from __future__ import annotations

import copy
from functools import partial
from typing import Any

from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.spec_utils import build_module
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.nn import Module

from mindspeed_tp.layers import one_rank
from mindspeed_tp.layers.attention import own_columns, repeat_groups, standalone
from mindspeed_tp.layers.one_rank import SizeOnlyGroup
from mindspeed_tp.layout import HeadLayout, refusals
from mindspeed_tp.layout.decision import Unaligned
from mindspeed_tp_patches.policy import own_attention, specs


def build(
    spec: object,
    true_config: TransformerConfig,
    decision: Unaligned,
    *,
    pg_collection: ProcessGroupCollection,
    **options: Any,
) -> Module:
    """Takes the arguments that Megatron gives a core attention, whose config may be nominal."""
    name = f"core_attention={getattr(specs.class_in(spec), '__name__', spec)}"
    layout, rank = decision.layout.attention, pg_collection.tp.rank()
    own_attention.check_core_options(true_config, decision, name)
    refusal = partial(refusals.refusal, "own_core", decision.reasons, name)
    groups = copy.copy(pg_collection)
    groups.tp = SizeOnlyGroup(1, refusal)
    with one_rank.as_default(groups.tp, true_config):
        core = build_module(spec, **options | {"config": true_config, "pg_collection": groups})
    if list(core.parameters()):  # Nothing says how they are split.
        raise refusal()
    _set_sizes(core, layout, layout.heads_by_rank[rank])
    group = SizeOnlyGroup(decision.reasons.ranks, refusal)
    core.forward = partial(_attend, core, true_config, layout, rank, group)
    return core


def _set_sizes(core: Module, layout: HeadLayout, heads: range) -> None:
    """Sets those attributes of Megatron's and TE's that say how much one rank has."""
    groups = sum(layout.kv_copies(heads))
    features = getattr(core, "hidden_size_per_partition", 0) // layout.heads.total
    sizes = {
        "num_attention_heads_per_partition": len(heads),
        "num_query_groups_per_partition": groups,
        "num_gqa_groups_per_partition": groups,
        "hidden_size_per_partition": features * len(heads),
    }
    vars(core).update({name: size for name, size in sizes.items() if hasattr(core, name)})


def _attend(
    core: Module,
    config: TransformerConfig,
    layout: HeadLayout,
    rank: int,
    group: ProcessGroup,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    """Repeats K and V until each has equally many query heads, as on stock's shards."""
    copies = layout.kv_copies(layout.heads_by_rank[rank])
    inputs = query, repeat_groups(key, copies), repeat_groups(value, copies)
    with one_rank.as_default(group, config):
        output = type(core).forward(core, *map(standalone, inputs), *args, **kwargs)
    return own_columns(output, layout, rank)
