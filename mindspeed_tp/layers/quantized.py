"""Reads and writes a parameter that Transformer Engine (TE) may keep in FP8."""

from __future__ import annotations

from typing import Any

import torch
from megatron.core.fp8_utils import is_float8tensor
from torch import Tensor


def plain(tensor: Tensor) -> Tensor:
    """Returns `tensor`, or a copy in its nominal dtype if it is quantized."""
    return tensor.detach().dequantize() if is_float8tensor(tensor) else tensor


@torch.no_grad()
def assign(parameter: Any, values: Tensor) -> None:
    """Gives a parameter its first values, before there is an optimizer."""
    values = values.to(parameter.device, parameter.dtype)
    if (amax := getattr(getattr(parameter, "_quantizer", None), "amax", None)) is not None:
        amax.zero_()  # It has seen the old values, which may be uninitialized memory.
    parameter.copy_(values)
    if hasattr(parameter, "_high_precision_init_val"):  # The optimizer starts from this copy.
        parameter._high_precision_init_val = values.cpu()
