"""Initializes a sharded layer's weights from the same random streams as stock."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from megatron.core.tensor_parallel import random
from torch import Tensor

from mindspeed_tp.layers import quantized
from mindspeed_tp.layers.parameters import specs_of

InitMethod = Callable[[Tensor], object]


@torch.no_grad()
def reset_parameters(layer: Any, init_method: InitMethod, expert: int | str = "") -> Tensor | None:
    """Initializes `weight` and zeroes `bias`, of the layer or of one expert in a grouped layer.

    With `use_cpu_initialization`, each rank draws the whole weight and keeps its shard, so every TP
    size starts from the same model. That whole weight is returned.
    """
    weight, bias = (getattr(layer, f"{name}{expert}", None) for name in ("weight", "bias"))
    spec = specs_of(layer).get(f"weight{expert}")
    if not layer.config.perform_initialization:
        return None
    if bias is not None:
        bias.zero_()
    if weight is None:
        return None
    if layer.config.use_cpu_initialization:
        whole = torch.empty(spec.whole_shape(weight) if spec else weight.shape, dtype=torch.float32)
        init_method(whole)
        quantized.assign(weight, spec.shard(whole) if spec else whole)
        return whole
    stream = []  # Megatron's default stream differs between TP ranks.
    if spec is None:
        stream = [random.get_data_parallel_rng_tracker_name()]
    elif getattr(layer, "is_expert", False):
        stream = [random.get_expert_parallel_rng_tracker_name()]
    values = quantized.plain(weight)
    with random.get_cuda_rng_tracker().fork(*stream):
        init_method(values)
    if values is not weight:
        quantized.assign(weight, values)
    return None
