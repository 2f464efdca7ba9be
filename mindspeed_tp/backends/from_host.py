"""Copies a small tensor from the host to the device, without a host sync."""

from __future__ import annotations

import torch
from torch import Tensor

from mindspeed_tp.errors import UnsupportedError


def to_device(on_host: Tensor, device: torch.device) -> Tensor:
    """Pins the tensor first: from other memory, torch_npu waits for the stream in any case."""
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        # Each replay would copy from host memory that has been freed.
        raise UnsupportedError(
            "A CUDA graph cannot capture this part of an unaligned layer, which copies sizes from "
            "the host. Leave it out of the graphs, or turn them off."
        )
    return on_host if device.type == "cpu" else on_host.pin_memory().to(device, non_blocking=True)
