"""Builds an MoE layer with uneven expert shards, and runs it on a rank that has no token."""

from __future__ import annotations

from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.tensor_parallel.layers import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer import MegatronModule, TransformerConfig
from megatron.core.transformer.mlp import MLPSubmodules
from megatron.core.transformer.moe import experts
from megatron.core.transformer.spec_utils import ModuleSpec
from torch import Tensor

from mindspeed_tp.collectives import forward_context, sequence
from mindspeed_tp.layers.like_te.experts import ColumnParallelGroupedLinear
from mindspeed_tp.layers.sharded import config_with
from mindspeed_tp.layers.state import state_of
from mindspeed_tp.layout import Split, axes
from mindspeed_tp.ops.padding import with_rows
from mindspeed_tp_patches.engine import Call, patch, registry
from mindspeed_tp_patches.policy import all_ranks, decisions, modules, specs
from mindspeed_tp_patches.shards import dispatcher_options, mlp
from mindspeed_tp_patches.shards.expert_counts import (
    own_random_stream,
    uneven_counts,
    with_own_dispatcher,
)
from mindspeed_tp_patches.shards.mappings import uneven
from mindspeed_tp_patches.stand_ins import absent
from mindspeed_tp_patches.upstream_fixes.experts import mark_experts

LAYER = "megatron.core.transformer.moe.moe_layer:MoELayer"


@patch(
    f"{LAYER}.__init__", part="MoE", reason="It builds its experts and dispatcher for equal shards."
)
def build_moe(
    call: Call,
    module: MegatronModule,
    config: TransformerConfig,
    submodules: Any,
    pg_collection: ProcessGroupCollection | None,
) -> None:
    decision = decisions.decision_of_part(config, modules.tp_group_of(pg_collection), axes.EXPERTS)
    counts = uneven_counts(decision)
    dispatcher_options.replace_deepep_if_it_cannot_run(config, counts)
    if decision is None:
        with decisions.constructing(None):  # Its experts must not see the model's decision.
            return call()
    if specs.class_in(submodules.experts) is getattr(experts, "GroupedMLP", None):
        absent.record("experts one by one")  # That class keeps all experts in one parameter.
        linears = MLPSubmodules(linear_fc1=ColumnParallelLinear, linear_fc2=RowParallelLinear)
        submodules = replace(submodules, experts=ModuleSpec(experts.SequentialMLP, {}, linears))
    with (
        decisions.constructing(decision),
        with_own_dispatcher(module, config, counts, pg_collection) if counts else nullcontext(),
    ):
        call(submodules=submodules)
    if not isinstance(module.experts, (experts.SequentialMLP, experts.TEGroupedMLP)):
        raise specs.foreign_layer("experts", type(module.experts), decision.reasons)
    state_of(module).decision = state_of(module.token_dispatcher).decision = decision
    return None


@patch(
    "megatron.core.transformer.moe.experts:SequentialMLP.__init__",
    part="MoE",
    reason="Ranks may draw unequally many weights, and it reduces some gradients in wrong groups.",
)
def build_sequential_experts(
    call: Call, module: MegatronModule, config: TransformerConfig, pg_collection: Any
) -> None:
    with own_random_stream(config, pg_collection):
        call()
    mark_experts(module)


@patch(
    "megatron.core.transformer.moe.experts:TEGroupedMLP.__init__",
    part="MoE",
    reason="Its linears split the width evenly.",
)
def build_grouped_experts(
    call: Call,
    module: MegatronModule,
    config: TransformerConfig,
    submodules: Any,
    pg_collection: ProcessGroupCollection,
) -> None:
    decision = decisions.current_decision(axes.EXPERT_WIDTH)
    width, ranks = config.moe_ffn_hidden_size, pg_collection.expt_tp.size()
    if decision:
        split = mlp.split_along(axes.EXPERT_WIDTH, width, ranks, decision)
        shard_specs = mlp.shard_specs(split, config)
        linears = specs.with_unaligned_linears(submodules, decision, axes.EXPERT_WIDTH, shard_specs)
    elif submodules.linear_fc1 is ColumnParallelGroupedLinear:  # among stock's layers
        registry.require("MoE")
        with_specs = {
            name: ModuleSpec(getattr(submodules, name), {"shard_spec": spec})
            for name, spec in mlp.shard_specs(Split.balanced(width, ranks), config).items()
        }
        linears = replace(submodules, **with_specs)
    else:
        call()
        mlp.register_stock_gates(module)
        return mark_experts(module)
    with own_random_stream(config, pg_collection):
        # Stock refuses this fusion with biases, though it adds those itself.
        call(submodules=linears, config=config_with(config, bias_dropout_fusion=False))
        module.config = module.linear_fc1.config = module.linear_fc2.config = config
        for expert in range(module.num_local_experts):  # in the order of sequential experts' draws
            module.linear_fc1.reset_expert(expert)
            module.linear_fc2.reset_expert(expert)
    return mark_experts(module)


@patch(
    f"{LAYER}.forward",
    part="MoE",
    reason="It fails on a rank that has no token, and hangs if only some ranks train an expert.",
)
def run_moe(
    call: Call, module: MegatronModule, hidden_states: Tensor, padding_mask: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    if _only_some_ranks_train(module, hidden_states):
        hidden_states = hidden_states.detach().requires_grad_()
        call = call.with_changes(hidden_states=hidden_states)
    context = forward_context.current()
    if (unpadded := context.unpadded) is None:
        return _with_a_token_on_each_rank(call, module, hidden_states, padding_mask)
    dispatcher_options.allow_uneven_tokens(module, unpadded)
    # The router would count the block's spare rows, in its losses and against its capacity.
    own, rows = context.own_tokens, len(hidden_states)
    with forward_context.within(sequence.context_with(unpadded)._replace(unpadded=None)):
        output, bias = call(hidden_states=hidden_states if own == rows else hidden_states[:own])
    return with_rows(output, rows), bias


def _only_some_ranks_train(module: MegatronModule, hidden_states: Tensor) -> bool:
    """Returns whether ranks with frozen experts would skip a backward pass that others wait for.

    That happens only if everything before the experts is frozen. The ranks compare once, since
    Megatron's DDP also assumes that the set of trained parameters never changes.
    """
    if not torch.is_grad_enabled() or hidden_states.requires_grad or _is_trained(module.router):
        return False
    state = state_of(module)
    if state.only_some_ranks_train is None:
        state.only_some_ranks_train = all_ranks.combine(
            "experts", _is_trained(module.experts), all_ranks.differ, module.ep_group
        )
    return bool(state.only_some_ranks_train)


def _is_trained(module: torch.nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in module.parameters())


def _with_a_token_on_each_rank(
    call: Call, module: MegatronModule, hidden_states: Tensor, padding_mask: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """Runs the layer, with one masked row of padding on each rank that has no token."""
    split = None
    if module.config.sequence_parallel and state_of(module).captured:
        # A graph may have routed the tokens already, and then the input is no longer a sequence.
        split = uneven(sequence.known_split(module.tp_group))
    elif module.config.sequence_parallel:
        split = sequence.uneven_split_of_local(hidden_states, module.tp_group)
    if split is None:
        return call()
    dispatcher_options.allow_uneven_tokens(module, split)
    if 0 not in split.sizes:
        with sequence.recorded(split):
            return call()
    rows, batch, _ = hidden_states.shape
    if padding_mask is None:
        padding_mask = hidden_states.new_zeros((batch, rows), dtype=torch.bool)
    spare = int(rows == 0)
    with (
        sequence.recorded(Split(tuple(max(size, 1) for size in split.sizes))),
        forward_context.changed(has_no_token=rows == 0),
    ):
        output, bias = call(
            hidden_states=F.pad(hidden_states, (0, 0, 0, 0, 0, spare)),
            padding_mask=F.pad(padding_mask, (0, spare), value=True),
        )
    return output[:rows], bias
