"""The MLP: one split of the FFN width serves its gate, up and down projections."""

from __future__ import annotations

from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.mlp import MLP, MLPSubmodules
from torch.distributed import ProcessGroup

from mindspeed_tp.collectives.sizes import cuts_of
from mindspeed_tp.errors import UnsupportedError
from mindspeed_tp.layers import holdings
from mindspeed_tp.layers.sharded import config_with
from mindspeed_tp.layout import Partition, Split
from mindspeed_tp.layout.cuts import Cut, Use
from mindspeed_tp.layout.decision import Unaligned
from mindspeed_tp.layout.options import Part
from mindspeed_tp.layout.planner import split_width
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
        decision = decisions.under_construction.get()
    else:
        decision = decisions.decision_of_part(
            config_with(config, ffn_hidden_size=width), group, Part.FFN
        )
    if decision is None or group is None:
        call()
        return note_gates(module)
    if specs.skips_its_linears(module):
        raise specs.foreign_layer("mlp", type(module), decision.reasons)
    split = split_of_mlp(width, group.size(), decision)
    call(submodules=specs.with_unaligned_linears(submodules, decision, **partitions(split, config)))
    module.tp_decision = decision
    cuts_of(group).record(Cut(split, Use.INNER))


def note_gates(module: MLP) -> None:
    if module.config.gated_linear_unit:
        holdings.note_gated(module.linear_fc1)


def split_of_mlp(width: int, ranks: int, decision: Unaligned) -> Split:
    """T5's encoder, or a user's own MLP, may have a width that the layout does not know."""
    split = decision.layout.of_mlp(width, ranks) or split_width(width, ranks, decision.unit)
    if any(size % decision.unit for size in split.sizes):
        raise UnsupportedError(
            f"FP8 needs every width in a layer to be a multiple of {decision.unit}, but an MLP's "
            f"best split is {split.sizes}. Change its width, use fewer ranks, or turn FP8 off."
        )
    return split


def partitions(split: Split, config: TransformerConfig) -> dict[str, dict[str, object]]:
    """The options of its two linears."""
    return {
        "linear_fc1": {"partition": Partition.of(split, 2 if config.gated_linear_unit else 1)},
        "linear_fc2": {"partition": Partition.of(split)},
    }
