"""Lets the MoE token dispatchers run when ranks have different numbers of tokens."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from mindspeed_tp.collectives import forward_context, functions, sequence
from mindspeed_tp.collectives.sizes import exchange_sizes
from mindspeed_tp.layers.state import decision_of, state_of
from mindspeed_tp.layout import Split
from mindspeed_tp_patches.engine import Call, patch
from mindspeed_tp_patches.policy import modules
from mindspeed_tp_patches.shards import mappings

if TYPE_CHECKING:
    from megatron.core.transformer.moe.token_dispatcher import MoEAllGatherTokenDispatcher

DISPATCHERS = "megatron.core.transformer.moe.token_dispatcher"
ALL_GATHER = f"{DISPATCHERS}:MoEAllGatherTokenDispatcher"
EQUAL_TOKENS = "It needs equally many tokens on all ranks."
TOKENS = "Here it moves tokens or their counts, and not the sequence."


@patch(f"{ALL_GATHER}.token_dispatch", part="MoE", reason=EQUAL_TOKENS)
def dispatch(call: Call, dispatcher: MoEAllGatherTokenDispatcher, hidden_states: Tensor) -> object:
    split = mappings.uneven(_token_split(dispatcher, hidden_states))
    state_of(dispatcher).token_split = split
    with forward_context.changed(dispatched_tokens=split):
        return call()


@patch(f"{ALL_GATHER}.token_combine", part="MoE", reason=EQUAL_TOKENS)
def combine(call: Call, dispatcher: MoEAllGatherTokenDispatcher) -> object:
    with forward_context.changed(dispatched_tokens=state_of(dispatcher).token_split):
        return call()


@patch(f"{DISPATCHERS}:{mappings.GATHER_ROWS}", only_here=True, part="MoE", reason=TOKENS)
def gather_tokens(
    call: Call, input_: Tensor, group: ProcessGroup, output_split_sizes: list[int] | None
) -> Tensor:
    return mappings.gather_by(_split(output_split_sizes, input_, group), call, input_, group)


@patch(
    f"{DISPATCHERS}:reduce_scatter_to_sequence_parallel_region",
    only_here=True,
    part="MoE",
    reason=TOKENS,
)
def return_tokens(
    call: Call, input_: Tensor, group: ProcessGroup, input_split_sizes: list[int] | None
) -> Tensor:
    split = _split(input_split_sizes, input_, group)
    return call() if split is None else functions.reduce_scatter(input_, split, group)


def _split(given: list[int] | None, tokens: Tensor, group: ProcessGroup) -> Split | None:
    """Returns how the tokens are split over `group`, or None if stock's call can handle them."""
    if mappings.peers(group) is None:
        return None
    if given is None:
        return forward_context.current().dispatched_tokens
    return mappings.given_split(given, tokens, group)


def _token_split(dispatcher: MoEAllGatherTokenDispatcher, tokens: Tensor) -> Split | None:
    group, tp_group = dispatcher.tp_ep_group, modules.tp_group(None)
    rows = sequence.known_split(tp_group) if tp_group else None
    if group.size() == 1 or not (decision_of(dispatcher) or mappings.uneven(rows)):
        return None
    if rows and dist.get_process_group_ranks(group) == dist.get_process_group_ranks(tp_group):
        return rows.scaled(dispatcher.hidden_shape[1])  # [rows, batch] are flattened to tokens.
    # Other ranks may have other microbatches. This dispatcher waits for the device in any case.
    return exchange_sizes(tokens, 0, group)
