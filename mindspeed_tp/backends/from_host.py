"""Copies a small tensor from the host to the device, without a host sync."""

from __future__ import annotations

import torch
from torch import Tensor


def to_device(on_host: Tensor, device: torch.device) -> Tensor:
    """Pins the tensor first: from other memory, torch_npu waits for the stream in any case."""
    return on_host if device.type == "cpu" else on_host.pin_memory().to(device, non_blocking=True)
