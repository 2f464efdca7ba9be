"""Fixes Megatron-Bridge's all-heads norm for MiniMax-M2, whose gradients depend on the TP size."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel
from torch import Tensor

from mindspeed_tp.collectives import functions
from mindspeed_tp_patches.engine import Call, patch

NORM = "megatron.bridge.models.minimax_m2.minimax_m2_provider:_FullDimRMSNorm"


@patch(f"{NORM}.__init__", reason="Its weight is split, but is not marked so.")
def mark_as_split(call: Call, norm: Any) -> None:
    call()
    tensor_parallel.set_tensor_model_parallel_attributes(norm.weight, True, 0, 1)
    group = norm._tp_group_getter()
    if group is not None and group.rank() % (group.size() // norm.shard_world_size):
        norm.weight.shared = True  # Ranks that share a KV group have copies, which count once.


@patch(f"{NORM}.forward", reason="Its backward pass leaves out the other ranks' heads.")
def normalize(call: Call, norm: Any, x: Tensor) -> Tensor:
    """`x` is `[sequence, batch, this rank's heads, head size]`."""
    group = norm._tp_group_getter()
    if group is None or group.size() == 1 or not torch.is_grad_enabled():
        return call()
    weight, copies = norm.weight, group.size() // norm.shard_world_size
    if copies > 1:  # Each copy gets the sum of their gradients, and so they stay alike.
        start = group.rank() // copies * len(weight)
        whole = F.pad(weight, (start, norm.global_dim - start - len(weight)))
        weight = functions.sum_gradients(whole, group)[start : start + len(weight)]
    features = x.flatten(2).float()
    squares = functions.all_reduce(features.square().sum(-1, keepdim=True), group)
    variance = functions.sum_gradients(squares, group) / (copies * norm.global_dim)
    return (weight * (features * torch.rsqrt(variance + norm.eps)).to(x.dtype)).view_as(x)
