"""Norms under sequence parallelism."""

from __future__ import annotations

from typing import Any

from mindspeed_tp.layers.sharded import config_with

from .registry import Original, bind, patch


@patch(
    "megatron.core.ops.norm.torch_norm:WrappedTorchNorm.__new__",
    "megatron.core.transformer.torch_norm:WrappedTorchNorm.__new__",
    reason="It refuses sequence parallelism.",
)
def build(original: Original, *args: Any, **kwargs: Any) -> Any:
    call = bind(original, *args, **kwargs)
    config = call.arguments["config"]
    if not config.sequence_parallel:
        return original(*args, **kwargs)
    call.arguments["config"] = config_with(config, sequence_parallel=False)
    norm = original(*call.args, **call.kwargs)
    for parameter in norm.parameters():
        # Each rank sees some of the tokens; Megatron sums the gradients that carry this mark.
        parameter.sequence_parallel = True
    return norm
