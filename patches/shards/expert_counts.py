"""Supports a number of experts that does not divide the expert-parallel size."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

import torch
from megatron.core.dist_checkpointing.mapping import ShardedTensorFactory
from megatron.core.transformer import MegatronModule, TransformerConfig
from megatron.core.transformer.moe.moe_utils import get_default_pg_collection

from mindspeed_tp import environment
from mindspeed_tp.layers.checkpoints import pieces_of
from mindspeed_tp.layers.dispatcher import UnevenExpertsDispatcher
from mindspeed_tp.layers.sharded import config_with, nominal_sizes
from mindspeed_tp.layers.state import decision_of, state_of
from mindspeed_tp.layout import Split, axes
from mindspeed_tp.layout.decision import Unaligned
from mindspeed_tp_patches.engine import Call, patch, temporary, versions
from mindspeed_tp_patches.policy import decisions, specs

MOE = "megatron.core.transformer.moe"
NUMBERING = "It numbers a rank's experts from its rank times their count."

#: The layer under construction, if its experts do not divide.
_uneven_layer: ContextVar[object] = ContextVar("uneven_layer", default=None)


def uneven_counts(decision: Unaligned | None) -> Split | None:
    """Returns each rank's number of experts, or None if those are equal."""
    if decision and axes.EXPERTS in decision.layout.uneven:
        return decision.layout[axes.EXPERTS]
    return None


@contextmanager
def with_own_dispatcher(
    module: MegatronModule, config: TransformerConfig, counts: Split, pg_collection: Any
) -> Iterator[None]:
    """Wraps the MoE layer's constructor, and then gives it an `UnevenExpertsDispatcher`."""
    if config.moe_shared_expert_overlap:
        config.moe_shared_expert_overlap = False
        environment.warn_once_per_job(
            "mindspeed-tp turns moe_shared_expert_overlap off, since the experts do not divide."
        )
    _keep_out_of_cuda_graphs(config)
    with temporary.value(_uneven_layer, module):
        yield
    groups = pg_collection or get_default_pg_collection()
    module.token_dispatcher = UnevenExpertsDispatcher(counts, config, groups)
    state_of(module.experts).decision = decisions.current_decision(axes.EXPERTS)


def _keep_out_of_cuda_graphs(config: TransformerConfig) -> None:
    """Our dispatcher reads its sizes on the host while it prepares the tokens."""
    scope = getattr(config, "cuda_graph_modules", None) or config.cuda_graph_scope or []
    for part in [each for each in scope if each.name == "moe_preprocess"]:
        scope.remove(part)
        environment.warn_once_per_job(
            "mindspeed-tp leaves moe_preprocess out of the CUDA graphs, since the experts do not "
            "divide."
        )


@patch(
    f"{MOE}.token_dispatcher:MoEAlltoAllTokenDispatcher.__init__",
    part="MoE",
    reason="It needs equally many experts on all ranks.",
)
def skip_stock_dispatcher(call: Call, dispatcher: object) -> None:
    if _uneven_layer.get() is None:
        call()


@contextmanager
def own_random_stream(config: TransformerConfig, pg_collection: Any) -> Iterator[None]:
    """Draws the experts from a forked CPU generator, so the main one stays equal on all ranks."""
    decision = decisions.current_decision(axes.EXPERTS)
    on_the_host = config.use_cpu_initialization and config.perform_initialization
    if not (uneven_counts(decision) and on_the_host):
        yield
        return
    seed = int(torch.randint(2**31, (), device="cpu")) + pg_collection.ep.rank()
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


@patch(
    f"{MOE}.moe_layer:BaseMoELayer.__init__",
    part="MoE",
    reason="It gives every rank the same number of experts.",
)
def count_experts(
    call: Call, module: MegatronModule, config: TransformerConfig, pg_collection: Any
) -> None:
    decision = decisions.current_decision(axes.EXPERTS)
    if not (decision and (counts := uneven_counts(decision))):
        return call()
    if _uneven_layer.get() != module:  # It would dispatch with one of stock's dispatchers.
        raise specs.foreign_layer("mlp", type(module), decision.reasons)
    own = counts.rows(pg_collection.ep.rank())
    call(config=config_with(config, **nominal_sizes(counts.ranks, num_moe_experts=len(own))))
    module.config, module.local_expert_indices = config, list(own)
    return None


@patch(
    "megatron.core.parameter_names:_get_local_expert_offset",
    releases=versions.NAMES_EXPERTS_IN_METRICS,
    part="MoE",
    reason=NUMBERING,
)
def first_expert(
    call: Call, num_experts: int | None, expert_parallel_rank: int, expert_parallel_size: int
) -> int:
    return Split.balanced(num_experts or 0, expert_parallel_size).starts[expert_parallel_rank]


@patch(f"{MOE}.experts:SequentialMLP.sharded_state_dict", part="MoE", reason=NUMBERING)
@patch(f"{MOE}.experts:TEGroupedMLP.sharded_state_dict", part="MoE", reason=NUMBERING)
def number_experts(
    call: Call, module: MegatronModule, prefix: str, sharded_offsets: tuple, metadata: dict | None
) -> dict[str, Any]:
    entries, counts = call(), uneven_counts(decision_of(module))
    if counts is None:
        return entries
    rank, axis = module.ep_group.rank(), len(sharded_offsets)
    shift = counts.starts[rank] - rank * counts.sizes[rank]
    for entry in entries.values():
        if (metadata or {}).get("singleton_local_shards"):
            number = rf"(?<=^{re.escape(prefix)}experts\.)\d+"
            entry.key = re.sub(number, lambda found: str(int(found[0]) + shift), entry.key)
        elif _stack_shape(entry)[axis : axis + 1] == (counts.sizes[rank] * counts.ranks,):
            _move(entry, axis, shift, counts.total)
    return entries


def _stack_shape(entry: Any) -> tuple[int, ...]:
    """Returns the leading axes: layers, and then experts unless all experts share the entry."""
    if pieces := pieces_of(entry):
        return pieces.stack_shape
    if isinstance(entry, ShardedTensorFactory):  # An adapter's, which has placed itself.
        return ()
    return tuple(entry.global_shape[: getattr(entry, "prepend_axis_num", None)])


def _move(entry: Any, axis: int, shift: int, total: int) -> None:
    """Shifts a checkpoint entry along the expert axis, and sets that axis's length to `total`."""

    def replaced(numbers: tuple[int, ...], number: int) -> tuple[int, ...]:
        return (*numbers[:axis], number, *numbers[axis + 1 :])

    def moved(shape: tuple[int, ...], offset: tuple[int, ...]) -> tuple[tuple[int, ...], ...]:
        return replaced(shape, total), replaced(offset, offset[axis] + shift)

    if pieces := pieces_of(entry):
        shape, offset = moved(pieces.stack_shape, pieces.stack_offset)
        entry.build_fn = replace(pieces, stack_shape=shape, stack_offset=offset)
        return
    entry.global_shape, entry.global_offset = moved(entry.global_shape, entry.global_offset)
    if getattr(entry, "axis_fragmentations", None):
        entry.axis_fragmentations = replaced(entry.axis_fragmentations, total)
