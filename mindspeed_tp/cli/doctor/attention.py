"""Compares each path through the attention kernels with plain torch, in float64 on the host."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from mindspeed_tp.layout.queries import Document, Window
from mindspeed_tp.ops.attention import alibi
from mindspeed_tp.ops.attention.fused import FusedAttention
from mindspeed_tp.ops.attention.masks import CAUSAL, EVERYTHING, Mask

_SCALE = 0.125


def _late(keys: range, queries: int) -> Document:
    return Document(keys, (range(len(keys) - queries, len(keys)),))


_WHOLE, _LATE = (_late(range(150), 150),), (_late(range(150), 67),)
#: A whole document, one token with padding after it, and a document with only its last queries.
_PACK = (
    _late(range(140), 140),
    Document(range(140, 141), (range(1),), padding=3),
    _late(range(144, 183), 17),
)
#: The first is longer than Ascend's 2048 x 2048 mask.
_LONG_PACK = (_late(range(2100), 2100), _late(range(2100, 2139), 17))


class Case(NamedTuple):
    documents: tuple[Document, ...]
    window: Window = CAUSAL
    packed: bool = False
    key_size: int = 64
    value_size: int = 64
    #: The number of query heads for each K/V head.
    groups: tuple[int, ...] = (3, 3, 1)
    dropout: float = 0.0
    has_sinks: bool = False
    has_alibi: bool = False
    soft_cap: float | None = None
    #: Whether a matrix hides a third of the keys.
    has_matrix: bool = False

    def shapes(self) -> list[tuple[int, ...]]:
        """Returns the shapes of Q, K, V and any sinks."""
        batch, heads = 1 if self.packed else 2, sum(self.groups)
        queries = sum(each.rows for each in self.documents), batch, heads, self.key_size
        keys = self.documents[-1].keys.stop, batch, len(self.groups)
        sinks = [(heads,)] * self.has_sinks
        return [queries, (*keys, self.key_size), (*keys, self.value_size), *sinks]


_PACKED = Case(_PACK, packed=True)
_LONG = Case(_LONG_PACK, packed=True, key_size=32, value_size=32, groups=(2,))
#: A name begins with the kernel that `MINDSPEED_TP_PLAIN` can turn off, if there is one.
CASES = {
    "attention": Case(_WHOLE),
    "attention, unmasked": Case(_LATE, EVERYTHING),
    "attention, one query": Case((_late(range(150), 1),)),
    "attention, mask": Case(_WHOLE, EVERYTHING, has_matrix=True),
    "attention, dropout": Case(_WHOLE, dropout=0.25),
    "attention, mask and dropout": Case(_WHOLE, EVERYTHING, has_matrix=True, dropout=0.25),
    "attention, sinks": Case(_WHOLE, has_sinks=True),
    "attention, mask and sinks": Case(_WHOLE, EVERYTHING, has_matrix=True, has_sinks=True),
    "attention, ALiBi": Case(_WHOLE, has_alibi=True),
    "attention, soft cap": Case(_WHOLE, soft_cap=2.0),
    "attention, size 20": Case(_WHOLE, key_size=20, value_size=12),
    "attention, size 256": Case(_WHOLE, key_size=256, value_size=256),
    "packed-attention, causal": _LONG,
    "packed-attention, window": _LONG._replace(window=(7, 0)),
    "packed-attention, two-sided": _PACKED._replace(window=(7, 3)),
    "packed-attention, unmasked": _PACKED._replace(window=EVERYTHING),
    "packed-attention, one whole": Case(_WHOLE, packed=True),
    "packed-attention, one query": Case((_late(range(150), 1),), packed=True),
    "packed-attention, late": Case(_LATE),
    "packed-attention, late drop": Case(_LATE, dropout=0.25),
    "packed-attention, dropout": _PACKED._replace(dropout=0.25),
    "packed-attention, sinks": _PACKED._replace(has_sinks=True),
    "packed-attention, size 128": _PACKED._replace(key_size=128, value_size=128),
    "packed-attention, size 192": _PACKED._replace(key_size=192, value_size=128),
    "packed-attention, size 256": _PACKED._replace(key_size=256, value_size=256, dropout=0.25),
}


def on_kernels(case: Case, query: Tensor, key: Tensor, value: Tensor, *sinks: Tensor) -> Tensor:
    """Attends as a layer does, and returns `[rows, batch, heads x size]`."""
    mask = Mask(causal=case.window == CAUSAL, packed=case.packed)
    if case.has_matrix:
        mask = Mask(allowed=_matrix(len(query), len(key), query.device)[None, None])
    elif case.window not in (CAUSAL, EVERYTHING):
        mask = Mask(window=case.window, packed=case.packed)
    slopes = _slopes(case).to(query.device) / _SCALE if case.has_alibi else None
    options = sinks[0] if sinks else None, slopes, case.soft_cap
    fused = FusedAttention(list(case.groups), _SCALE, case.dropout, *options)
    return fused.attend(mask, query, key, value, case.documents)


def results(case: Case, dtype: torch.dtype, device: str) -> tuple[list[Tensor], list[Tensor]]:
    """Returns the output and the gradients from the kernels, and the same from plain torch."""
    generator = torch.Generator().manual_seed(0)
    inputs = [torch.randn(shape, generator=generator).to(dtype) for shape in case.shapes()]
    on_device = [each.to(device, copy=True).requires_grad_() for each in inputs]
    exact = [each.double().requires_grad_() for each in inputs]
    kept = _kept_by_dropout(case, *on_device) if case.dropout else 1.0
    torch.manual_seed(0)
    found, expected = on_kernels(case, *on_device), _plain(case, kept, *exact)
    gradient = torch.randn(expected.shape, generator=generator).to(dtype)
    return (
        [found, *torch.autograd.grad(found, on_device, gradient.to(device))],
        [expected, *torch.autograd.grad(expected, exact, gradient.double())],
    )


def _kept_by_dropout(case: Case, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Returns `[batch, heads, queries, keys]`, 1 where the kernel's dropout keeps a weight.

    With one-hot values the output shows the weights, a block of keys at a time. The seed makes
    every call drop the same ones.
    """
    blocks = []
    for one_hot in torch.eye(len(key) + -len(key) % case.value_size).split(case.value_size, 1):
        values = one_hot[: len(key), None, None].to(value).expand_as(value).contiguous()
        torch.manual_seed(0)
        blocks.append(on_kernels(case, 0 * query, key, values).detach().cpu() != 0)
    by_head = [each.unflatten(2, (-1, case.value_size)) for each in blocks]
    kept = torch.cat(by_head, dim=-1)[..., : len(key)].permute(1, 2, 0, 3).double()
    share = kept[:, :, _visible(case)].mean()
    return kept if abs(share - (1 - case.dropout)) < 0.02 else kept * math.nan


def _plain(
    case: Case, kept: Tensor | float, query: Tensor, key: Tensor, value: Tensor, *sinks: Tensor
) -> Tensor:
    key, value = (each.repeat_interleave(torch.tensor(case.groups), 2) for each in (key, value))
    scores = torch.einsum("qbhd,kbhd->bhqk", query, key) * _SCALE
    if case.has_alibi:
        scores = scores + _slopes(case)[:, None, None] * torch.arange(len(key))
    if case.soft_cap:
        scores = case.soft_cap * (scores / case.soft_cap).tanh()
    visible = _visible(case)
    columns = [each[:, None, None].expand(*scores.shape[:-1], 1) for each in sinks]
    weights = torch.cat([scores.masked_fill(~visible, -1e300), *columns], dim=-1).softmax(-1)
    weights = weights[..., : len(key)] * visible * kept / (1 - case.dropout)
    return torch.einsum("bhqk,kbhd->qbhd", weights, value).flatten(2)


def _visible(case: Case) -> Tensor:
    """Returns `[rows, keys]`, True where a query sees a key. A row of padding sees none."""
    keys, rows = torch.arange(case.documents[-1].keys.stop), []
    before, after = (len(keys) if reach < 0 else reach for reach in case.window)
    for each in case.documents:
        (span,) = each.spans
        ahead = keys - each.keys.start - torch.arange(span.start, span.stop)[:, None]
        is_own = (keys >= each.keys.start) & (keys < each.keys.stop)
        rows.append(is_own & (ahead >= -before) & (ahead <= after))
        rows.append(torch.zeros(each.padding, len(keys), dtype=torch.bool))
    visible = torch.cat(rows)
    return visible & _matrix(len(visible), len(keys), keys.device) if case.has_matrix else visible


def _matrix(queries: int, keys: int, device: torch.device) -> Tensor:
    rows, columns = (torch.arange(count, device=device) for count in (queries, keys))
    return (rows[:, None] + columns) % 3 > 0


def _slopes(case: Case) -> Tensor:
    return torch.tensor(alibi.slopes(sum(case.groups)))
