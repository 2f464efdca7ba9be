"""Megatron's attention masks, in the terms of `scaled_dot_product_attention`."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, TypeVar

import torch
from torch import Tensor

from mindspeed_tp.scope import PassVariable

T = TypeVar("T")


@dataclass(frozen=True)
class Mask:
    causal: bool = False
    #: True where a query may attend to a key. Broadcasts to `[batch, heads, queries, keys]`.
    allowed: Tensor | None = None
    #: True for queries that may attend to nothing. Stock spreads those evenly over all keys.
    blind: Tensor | None = None


# Holds each source too, so that its address stays taken.
_masks_read: PassVariable[dict[object, tuple[object, Any]]] = PassVariable("masks")


def masks_read_once() -> AbstractContextManager[None]:
    """Within this block a mask is read once, not once per layer."""
    return _masks_read.set({}) if _masks_read.get() is None else nullcontext()


def read_mask(masked: Tensor | None, causal: bool, spans: tuple[range, ...], keys: int) -> Mask:
    """As in stock, True hides a key, and a given mask replaces the causal one.

    `spans` are the queries' positions among the keys.
    """
    if masked is None:
        return Mask(causal)
    # Recomputation passes a detached alias, so a mask is known by its memory.
    identity = (masked.data_ptr(), masked.shape, masked.stride(), spans, keys)
    return _once(identity, masked, lambda: _analyse(masked, spans, keys))


def within_window(mask: Mask, window: tuple[int, int], spans: tuple[range, ...], keys: int) -> Mask:
    """A mask with a matrix, hiding as well the keys that lie outside the window."""

    def combine() -> Mask:
        assert mask.allowed is not None
        before, after = (keys if reach < 0 else reach for reach in window)
        position = torch.arange(keys, device=mask.allowed.device)
        ahead = position - _positions(position, spans)[:, None]
        hidden = ~mask.allowed | (ahead < -before) | (ahead > after)
        return _analyse(hidden if mask.blind is None else hidden | mask.blind, spans, keys)

    return _once((id(mask), *window), mask, combine)


def _positions(position: Tensor, spans: tuple[range, ...]) -> Tensor:
    return torch.cat([position[span.start : span.stop] for span in spans])


def band_mask(queries: int, keys: int, first: int, last: int, like: Tensor) -> Mask:
    """Query `i` sees the keys from `i + first` to `i + last`."""

    def band() -> Mask:
        everything = like.new_ones(1, 1, queries, keys, dtype=torch.bool)
        return Mask(allowed=everything.triu_(first).tril_(last))

    return _once((queries, keys, first, last), None, band)


def read_documents(packing: Any, tokens: int) -> list[tuple[int, int]]:
    """For each document in Megatron's `PackedSeqParams`: its tokens, and the padding after it."""
    return _once(id(packing), packing, lambda: _documents(packing, tokens))


def _once(identity: object, source: object, read: Callable[[], T]) -> T:
    cache = _masks_read.get()
    if cache is None:
        return read()
    if identity not in cache:
        cache[identity] = source, read()
    return cache[identity][1]


def _documents(packing: Any, tokens: int) -> list[tuple[int, int]]:
    ends, padded = packing.cu_seqlens_q, packing.cu_seqlens_q_padded
    ends, slots = torch.stack([ends, ends if padded is None else padded.to(ends)]).tolist()
    slots[-1] = tokens if slots[-1] <= tokens else -1
    lengths = [stop - start for start, stop in pairwise(ends)]
    documents = [(n, b - a - n) for n, (a, b) in zip(lengths, pairwise(slots), strict=True)]
    if slots[0] != 0 or min(min(document) for document in documents) < 0:
        raise ValueError(
            f"cu_seqlens_q is {ends}; it must rise from 0 and, with any padding, stay within the "
            f"{tokens} tokens of the whole sequence."
        )
    return documents


def _analyse(masked: Tensor, spans: tuple[range, ...], keys: int) -> Mask:
    """Spots the masks that the fused kernels need no matrix for, with one host sync."""
    queries = sum(map(len, spans))
    if len(spans) > 1 and masked.shape[-2:] == (keys, keys):  # not cut for context parallelism
        masked = torch.cat([masked[..., span.start : span.stop, :] for span in spans], dim=-2)
    if masked.dtype != torch.bool:
        raise TypeError(
            f"attention_mask is {masked.dtype}; it must be torch.bool, True where a key is hidden."
        )
    if masked.dim() > 4 or any(
        size not in (1, full)
        for size, full in zip(reversed(masked.shape), (keys, queries), strict=False)
    ):
        raise ValueError(
            f"attention_mask has shape {tuple(masked.shape)}; it must broadcast to "
            f"[batch, heads, {queries}, {keys}], over the whole sequence."
        )
    masked = masked[(None,) * (4 - masked.dim())]
    blind = masked.all(-1, keepdim=True)
    facts = [masked.any(), blind.any()]
    if masked.shape[-2:] == (queries, keys) and queries <= keys:
        position = torch.arange(keys, device=masked.device)
        facts.append((masked == (position > _positions(position, spans)[:, None])).all())
    hides_any, has_blind, *is_causal = torch.stack(facts).tolist()
    if not hides_any or any(is_causal):
        return Mask(causal=hides_any)
    return Mask(allowed=~masked | blind, blind=blind if has_blind else None)
