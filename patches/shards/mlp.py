"""Builds the MLP with uneven shards of the FFN width."""

from __future__ import annotations

from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.mlp import MLP, MLPSubmodules
from megatron.core.transformer.moe.shared_experts import SharedExpertMLP
from torch.distributed import ProcessGroup

from mindspeed_tp import environment
from mindspeed_tp.collectives.history import registry_of
from mindspeed_tp.errors import UnsupportedError
from mindspeed_tp.layers import parameters
from mindspeed_tp.layers.shard_spec import ShardSpec, columns, rows
from mindspeed_tp.layers.sharded import config_with
from mindspeed_tp.layers.state import state_of
from mindspeed_tp.layout import Split, axes
from mindspeed_tp.layout.decision import Unaligned
from mindspeed_tp.layout.planner import split_width
from mindspeed_tp.layout.split_registry import FeatureKind, FeatureSplit
from mindspeed_tp_patches.engine import Call, patch
from mindspeed_tp_patches.policy import decisions, modules, specs


@patch("megatron.core.transformer.mlp:MLP.__init__", reason="Its linears split the width evenly.")
def build_mlp(
    call: Call,
    module: MLP,
    config: TransformerConfig,
    submodules: MLPSubmodules,
    is_expert: bool,
    ffn_hidden_size: int | None,
    tp_group: ProcessGroup | None,
) -> None:
    group = modules.tp_group(tp_group, is_expert)
    width = ffn_hidden_size or config.ffn_hidden_size
    if is_expert:  # Its group is not the model's, so it cannot decide by itself.
        axis = axes.EXPERT_WIDTH
        decision = decisions.current_decision(axis)
    else:
        axis = axes.SHARED_EXPERT_WIDTH if isinstance(module, SharedExpertMLP) else axes.FFN
        own_config = config_with(config, ffn_hidden_size=width)
        decision = decisions.decision_of_part(own_config, group, axis, axes.FFN)
    if decision is None or group is None:
        call()
        return register_stock_gates(module)
    if specs.skips_its_linears(module):
        environment.warn_without_repeating(
            f"mindspeed-tp builds a plain MLP, which changes only the speed: "
            f"{type(module).__name__} does not run {decision.reasons.where()}."
        )
        module.__class__ = MLP

    split = split_along(axis, width, group.size(), decision)
    linears = shard_specs(split, config)
    call(submodules=specs.with_unaligned_linears(submodules, decision, axis, linears))
    state_of(module).decision = decision
    registry_of(group).record(FeatureSplit(split, FeatureKind.INNER))


def shard_specs(width: Split, config: TransformerConfig) -> dict[str, ShardSpec]:
    """Returns both linears' specs. They share one split, so gate and up columns stay paired."""
    first = rows(gate=width, up=width) if config.gated_linear_unit else rows(width)
    return {"linear_fc1": first, "linear_fc2": columns(width)}


def register_stock_gates(module: MLP) -> None:
    """Adds the gate and up sections to a stock `linear_fc1`, which does not know of them."""
    fc1 = parameters.specs_of(module.linear_fc1)
    spec = parameters.weight_spec(module.linear_fc1)
    if module.config.gated_linear_unit and spec and spec.is_stock:
        dims = {name: each.dim for name, each in fc1.items()}
        parameters.register_stock(module.linear_fc1, dims, spec.group, spec.own_size, stride=2)


def split_along(axis: str, width: int, ranks: int, decision: Unaligned) -> Split:
    """Returns the layout's split, or a new one for an MLP of another width, as in T5's encoder."""
    split = decision.layout.splits.get(axis)
    if split is None or (split.total, split.ranks) != (width, ranks):
        speeds = decision.shape.speeds_on(ranks)
        split = split_width(width, ranks, decision.unit, decision.block, speeds)
    if any(size % decision.unit for size in split.sizes):
        raise UnsupportedError(
            f"FP8 needs every width in a layer to be a multiple of {decision.unit}, but an MLP's "
            f"best split is {split.sizes}. Change its width, use fewer ranks, or turn FP8 off."
        )
    return split
