"""A mixture of experts: its experts' gradients, and its dispatchers on an uneven sequence."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core.transformer.moe.experts import SequentialMLP
from torch import Tensor

from mindspeed_tp.collectives import sequence
from mindspeed_tp.collectives.sizes import exchange_sizes
from mindspeed_tp.layout import Split
from mindspeed_tp_patches.engine.registry import Original, bind, patch
from mindspeed_tp_patches.policy import choice
from mindspeed_tp_patches.stand_ins import te_specs

MOE = "megatron.core.transformer.moe"
DISPATCHERS = f"{MOE}.token_dispatcher"


@patch(
    f"{MOE}.moe_layer:MoELayer.__init__", reason="Refuses experts that cannot be split unevenly."
)
def build(original: Original, module: Any, *args: Any, **kwargs: Any) -> None:
    te_specs.mend_te_imports()
    arguments = bind(original, module, *args, **kwargs).arguments
    group = choice.tp_group_of(arguments["pg_collection"])
    layout = choice.under_construction.get() or choice.choose_layout(arguments["config"], group)
    with choice.under_construction.set(layout):
        original(module, *args, **kwargs)
    if layout:
        if not isinstance(module.experts, SequentialMLP):
            raise choice.foreign_layer("experts", type(module.experts), layout)
        module.unaligned_layout, module.token_dispatcher.serves_unaligned = layout, True


@patch(f"{MOE}.moe_layer:MoELayer.forward", reason="It fails on a rank that has no token.")
def forward(
    original: Original, module: Any, hidden_states: Tensor, *args: Any, **kwargs: Any
) -> Any:
    """Such a rank brings one row of padding, which no loss counts and no gradient comes from."""
    split = None
    if module.config.sequence_parallel:
        split = sequence.uneven_split_of_local(hidden_states, module.tp_group)
    with sequence.recorded_sequence.set(split or sequence.recorded_sequence.get()):
        if split is None or 0 not in split.sizes:
            return original(module, hidden_states, *args, **kwargs)
    call = bind(original, module, hidden_states, *args, **kwargs)
    (rows, batch, _), mask = hidden_states.shape, call.arguments["padding_mask"]
    if mask is None:
        mask = hidden_states.new_zeros((batch, rows), dtype=torch.bool)
    call.arguments["hidden_states"] = F.pad(hidden_states, (0, 0, 0, 0, 0, int(rows == 0)))
    call.arguments["padding_mask"] = F.pad(mask, (0, int(rows == 0)), value=True)
    with sequence.recorded_sequence.set(Split(tuple(max(size, 1) for size in split.sizes))):
        output, bias = original(*call.args, **call.kwargs)
    return output[:rows], bias


@patch(
    f"{MOE}.experts:SequentialMLP.__init__",
    reason="With another TP size for experts, it reduces some of their gradients in wrong groups.",
)
def mark_experts(original: Original, module: Any, *args: Any, **kwargs: Any) -> None:
    original(module, *args, **kwargs)
    if module.config.expert_tensor_parallel_size == module.config.tensor_model_parallel_size:
        return
    for parameter in module.parameters():
        parameter.allreduce = False
        if getattr(parameter, "sequence_parallel", False):  # the bias of a whole expert
            parameter.sequence_parallel, parameter.tensor_model_parallel = False, True


@patch(
    f"{DISPATCHERS}:MoEAlltoAllTokenDispatcher.preprocess",
    reason="What it gathers here is a count per expert, not the sequence.",
)
def count_tokens(original: Original, dispatcher: Any, *args: Any, **kwargs: Any) -> Any:
    counts = Split((dispatcher.num_experts,) * dispatcher.tp_ep_group.size())
    with sequence.recorded_sequence.set(counts):
        return original(dispatcher, *args, **kwargs)


@patch(
    f"{DISPATCHERS}:MoEAllGatherTokenDispatcher.token_dispatch",
    reason="It needs equally many tokens on all ranks.",
)
def gather_tokens(
    original: Original, dispatcher: Any, hidden_states: Tensor, *args: Any, **kwargs: Any
) -> Any:
    dispatcher.token_split = _token_split(dispatcher, hidden_states)
    with sequence.recorded_sequence.set(dispatcher.token_split):
        return original(dispatcher, hidden_states, *args, **kwargs)


@patch(
    f"{DISPATCHERS}:MoEAllGatherTokenDispatcher.token_combine",
    reason="It needs equally many tokens on all ranks.",
)
def return_tokens(original: Original, dispatcher: Any, *args: Any, **kwargs: Any) -> Any:
    with sequence.recorded_sequence.set(dispatcher.token_split):
        return original(dispatcher, *args, **kwargs)


def _token_split(dispatcher: Any, tokens: Tensor) -> Split:
    group, tp_group = dispatcher.tp_ep_group, choice.tp_group(None)
    rows = sequence.recorded_split(tp_group) if tp_group else None
    uneven = getattr(dispatcher, "serves_unaligned", False) or (rows and not rows.even)
    if not uneven or group.size() == 1:
        return Split((len(tokens),) * group.size())
    if rows and dist.get_process_group_ranks(group) == dist.get_process_group_ranks(tp_group):
        return rows.scaled(dispatcher.hidden_shape[1])
    # Other ranks may have other microbatches. This dispatcher waits for the device in any case.
    return exchange_sizes(tokens, 0, group)
