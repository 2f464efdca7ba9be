"""The MLP: one split of the FFN width serves its gate, up and down projections."""

from __future__ import annotations

from typing import Any

from mindspeed_tp.layout import Partition
from mindspeed_tp.layout.cuts import Use, cuts
from mindspeed_tp.layout.planner import split_width
from mindspeed_tp_patches.engine.registry import Original, bind, patch
from mindspeed_tp_patches.policy import choice


@patch("megatron.core.transformer.mlp:MLP.__init__", reason="Its linears split the width evenly.")
def build(original: Original, module: Any, *args: Any, **kwargs: Any) -> None:
    call = bind(original, module, *args, **kwargs)
    config, is_expert = call.arguments["config"], call.arguments["is_expert"]
    group = choice.tp_group(call.arguments["tp_group"], is_expert)
    layout = choice.under_construction.get()
    if layout is None and not is_expert:  # An expert's group is not the model's.
        layout = choice.choose_layout(config, group)
    if layout is None or group is None:
        return original(module, *args, **kwargs)
    width, split = call.arguments["ffn_hidden_size"] or config.ffn_hidden_size, layout.ffn
    if (width, group.size()) != (split.total, split.ranks):
        split = split_width(width, group.size())
    call.arguments["submodules"] = choice.with_unaligned_linears(
        call.arguments["submodules"],
        layout,
        linear_fc1=Partition.of(split, stride=2 if config.gated_linear_unit else 1),
        linear_fc2=Partition.of(split),
    )
    original(*call.args, **call.kwargs)
    module.unaligned_layout = layout
    cuts.note(module, split, Use.INNER)
