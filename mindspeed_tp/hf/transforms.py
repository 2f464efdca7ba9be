"""How Hugging Face's tensors become one of Megatron's, and back, without loss."""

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
    #: Whether `join` changes the values. It then gives float64, which loses no bit of them.
    computes: bool = False


def _interleave(qkv: Sequence[Tensor], shape: ModelShape) -> Tensor:
    """Orders the rows group by group, as Megatron does: `q q q k v | q q q k v | ...`."""
    return torch.cat([part.unflatten(0, (shape.groups, -1)) for part in qkv], dim=1).flatten(0, 1)


def _separate(fused: Tensor, shape: ModelShape) -> list[Tensor]:
    return _by_group(fused, shape.groups, [shape.heads // shape.groups, 1, 1])


def _qkv_rows(shape: ModelShape) -> list[int]:
    return [heads * shape.head_size for heads in (shape.heads, shape.groups, shape.groups)]


def _join_gated(parts: Sequence[Tensor], shape: ModelShape) -> Tensor:
    """transformers has each head's gate after its query, and Megatron after the group's queries."""
    query, gate = (x.flatten(0, 1) for x in parts[0].unflatten(0, (shape.heads, 2, -1)).unbind(1))
    return _interleave([query, gate, *parts[1:]], shape)


def _split_gated(fused: Tensor, shape: ModelShape) -> list[Tensor]:
    both, key, value = _by_group(fused, shape.groups, [2 * shape.heads // shape.groups, 1, 1])
    by_head = both.unflatten(0, (shape.groups, 2, -1, shape.head_size)).transpose(1, 2)
    return [by_head.flatten(0, 3), key, value]


def _by_group(rows: Tensor, groups: int, shares: Sequence[int]) -> list[Tensor]:
    """Separates the parts of which each group has some rows, in the proportions of `shares`."""
    sizes = [len(rows) // groups * share // sum(shares) for share in shares]
    return [part.flatten(0, 1) for part in rows.unflatten(0, (groups, -1)).split(sizes, 1)]


def _sections(shape: ModelShape) -> list[int]:
    """Returns the rows of Gated DeltaNet's query, key, value, z, beta and alpha."""
    (mixer,) = shape.mixers
    return list(mixer.sections.values())


def _join_by_key_head(parts: Sequence[Tensor], shape: ModelShape) -> Tensor:
    groups, sizes = shape.mixers[0].groups, _sections(shape)
    qkvz, scalars = _by_group(parts[0], groups, sizes[:4]), _by_group(parts[1], groups, sizes[4:])
    return torch.cat(qkvz + scalars)


def _split_by_key_head(whole: Tensor, shape: ModelShape) -> list[Tensor]:
    parts = [x.unflatten(0, (shape.mixers[0].groups, -1)) for x in whole.split(_sections(shape))]
    return [torch.cat(each, dim=1).flatten(0, 1) for each in (parts[:4], parts[4:])]


def _split_after_qkv(whole: Tensor, shape: ModelShape) -> Sequence[Tensor]:
    sizes = _sections(shape)
    return whole.split([sum(sizes[:3]), *sizes[3:]])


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
GATED_Q_K_AND_V = Transform(_join_gated, _split_gated)
# Gated DeltaNet's input projection. Qwen3-Next stores it key head by key head, in two tensors.
QKVZ_AND_BA = Transform(_join_by_key_head, _split_by_key_head)
QKV_Z_B_AND_A = Transform(GATE_AND_UP.join, _split_after_qkv)
# Megatron centres all of a model's norms on zero. transformers leaves out Gated DeltaNet's.
MINUS_ONE = Transform(
    lambda parts, _: parts[0].double() - 1, lambda whole, _: [whole.double() + 1], computes=True
)
