"""How Hugging Face's tensors become one of Megatron's, and back. None of these changes a value."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from mindspeed_tp.layout import ModelShape


@dataclass(frozen=True)
class Transform:
    """`join` makes one Megatron tensor from Hugging Face tensors, and `split` reverses that."""

    join: Callable[[Sequence[Tensor], ModelShape], Tensor]
    split: Callable[[Tensor, ModelShape], Sequence[Tensor]]


def _interleave(qkv: Sequence[Tensor], shape: ModelShape) -> Tensor:
    """Orders the rows group by group, as Megatron does: `q q q k v | q q q k v | ...`."""
    return torch.cat([part.unflatten(0, (shape.groups, -1)) for part in qkv], dim=1).flatten(0, 1)


def _separate(fused: Tensor, shape: ModelShape) -> list[Tensor]:
    sizes = [heads * shape.head_size for heads in (shape.heads // shape.groups, 1, 1)]
    return [part.flatten(0, 1) for part in fused.unflatten(0, (shape.groups, -1)).split(sizes, 1)]


def _qkv_rows(shape: ModelShape) -> list[int]:
    return [heads * shape.head_size for heads in (shape.heads, shape.groups, shape.groups)]


SAME = Transform(lambda parts, _: parts[0], lambda whole, _: [whole])
GATE_AND_UP = Transform(lambda parts, _: torch.cat(list(parts)), lambda whole, _: whole.chunk(2))
Q_K_AND_V = Transform(_interleave, _separate)
# GPT-2 stores its matrices as [inputs, outputs], and Q, K and V end to end.
TRANSPOSED = Transform(lambda parts, _: parts[0].t(), lambda whole, _: [whole.t()])
TRANSPOSED_QKV = Transform(
    lambda parts, shape: _interleave(parts[0].t().chunk(3), shape),
    lambda whole, shape: [torch.cat(_separate(whole, shape)).t()],
)
# Phi-3 stores Q, K and V end to end.
JOINED_QKV = Transform(
    lambda parts, shape: _interleave(parts[0].split(_qkv_rows(shape)), shape),
    lambda whole, shape: [torch.cat(_separate(whole, shape))],
)
# gpt-oss stores [inputs, outputs] too, and its outputs are gate, up, gate, up.
ALTERNATING_GATE_AND_UP = Transform(
    lambda parts, _: parts[0].t().unflatten(0, (-1, 2)).transpose(0, 1).flatten(0, 1),
    lambda whole, _: [whole.unflatten(0, (2, -1)).transpose(0, 1).flatten(0, 1).t()],
)
