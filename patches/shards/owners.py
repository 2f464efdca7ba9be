"""Registers every Megatron module, so that `sharding` finds replicated parameters quickly too."""

from __future__ import annotations

from torch.nn import Module

from mindspeed_tp.layers.state import state_of
from mindspeed_tp_patches.engine import Call, patch


@patch(
    "megatron.core.transformer.module:MegatronModule.__init__",
    reason="A parameter does not know its module, so each norm would cost a search of all layers.",
)
def register(call: Call, module: Module) -> None:
    call()
    state_of(module)
