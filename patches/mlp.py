"""The MLP: one split of the FFN width serves its gate, up and down projections."""

from __future__ import annotations

from typing import Any

from mindspeed_tp.layout import Partition

from . import choice
from .registry import Original, bind, patch


@patch("megatron.core.transformer.mlp:MLP.__init__", reason="Its linears split the width evenly.")
def build(original: Original, module: Any, *args: Any, **kwargs: Any) -> None:
    call = bind(original, module, *args, **kwargs)
    config = call.arguments["config"]
    if call.arguments["is_expert"]:  # Its group and width are not the model's.
        return original(module, *args, **kwargs)
    layout = choice.layout_of_part(config, choice.tp_group(call.arguments["tp_group"]))
    if layout is None:
        return original(module, *args, **kwargs)
    call.arguments["submodules"] = choice.with_unaligned_linears(
        call.arguments["submodules"],
        layout,
        linear_fc1=Partition.of(layout.ffn, stride=2 if config.gated_linear_unit else 1),
        linear_fc2=Partition.of(layout.ffn),
    )
    original(*call.args, **call.kwargs)
    module.unaligned_layout = layout
