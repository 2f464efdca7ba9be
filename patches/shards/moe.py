"""A mixture-of-experts layer: its experts' shards, and a rank that has no token."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import MegatronModule, TransformerConfig
from torch import Tensor

from mindspeed_tp.collectives import sequence
from mindspeed_tp.layout import Split
from mindspeed_tp_patches.engine import Call, patch
from mindspeed_tp_patches.policy import decisions, modules, specs

LAYER = "megatron.core.transformer.moe.moe_layer:MoELayer"


@patch(f"{LAYER}.__init__", part="MoE", reason="Refuses experts that cannot be split unevenly.")
def build_moe(
    call: Call,
    module: MegatronModule,
    config: TransformerConfig,
    pg_collection: ProcessGroupCollection | None,
) -> None:
    from megatron.core.transformer.moe.experts import SequentialMLP

    decision = decisions.decision_of_part(config, modules.tp_group_of(pg_collection))
    with decisions.constructing(decision):
        call()
    if decision:
        if not isinstance(module.experts, SequentialMLP):
            raise specs.foreign_layer("experts", type(module.experts), decision.cause)
        module.tp_decision = module.token_dispatcher.tp_decision = decision


@patch(f"{LAYER}.forward", part="MoE", reason="It fails on a rank that has no token.")
def with_a_token_on_each_rank(
    call: Call, module: MegatronModule, hidden_states: Tensor, padding_mask: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """Such a rank brings one row of padding, which no loss counts and no gradient comes from."""
    split = None
    if module.config.sequence_parallel:
        split = sequence.uneven_split_of_local(hidden_states, module.tp_group)
    if split is None:
        return call()
    if 0 not in split.sizes:
        with sequence.on_record(split):
            return call()
    rows, batch, _ = hidden_states.shape
    if padding_mask is None:
        padding_mask = hidden_states.new_zeros((batch, rows), dtype=torch.bool)
    spare = int(rows == 0)
    with sequence.on_record(Split(tuple(max(size, 1) for size in split.sizes))):
        output, bias = call(
            hidden_states=F.pad(hidden_states, (0, 0, 0, 0, 0, spare)),
            padding_mask=F.pad(padding_mask, (0, spare), value=True),
        )
    return output[:rows], bias
