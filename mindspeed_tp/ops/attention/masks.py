"""Represents attention masks by their structure where possible, since a matrix is slower."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from mindspeed_tp.layout.queries import Window
from mindspeed_tp.ops.attention.document_mask import Lengths, hidden_keys
from mindspeed_tp.ops.pass_cache import cached_for, on_host

CAUSAL: Window = (-1, 0)
EVERYTHING: Window = (-1, -1)


class Grid(NamedTuple):
    """The positions of this rank's queries among all the keys."""

    spans: tuple[range, ...]
    keys: int
    #: The context-parallel ranks, which have the other queries.
    peers: ProcessGroup | None = None

    @property
    def queries(self) -> int:
        return sum(map(len, self.spans))

    def positions(self, device: torch.device) -> Tensor:
        """Returns each query's index among the keys, as `[queries, 1]`."""
        runs = [torch.arange(span.start, span.stop, device=device) for span in self.spans]
        return torch.cat(runs)[:, None]

    def outside(self, window: Window, device: torch.device) -> Tensor:
        """Returns `[queries, keys]`, True for the keys outside each query's window."""
        before, after = (self.keys + self.queries if reach < 0 else reach for reach in window)
        key, own = torch.arange(self.keys, device=device), self.positions(device)
        return (key < own - before) | (key > own + after)


@dataclass(frozen=True)
class Mask:
    """An attention mask: none at all, `causal`, a sliding `window`, or the matrix `allowed`."""

    causal: bool = False
    window: Window | None = None
    #: True where a query may attend to a key. Broadcasts to `[batch, heads, queries, keys]`.
    allowed: Tensor | None = None
    #: True for fully masked queries. `allowed` shows them all keys, to avoid NaN.
    blind: Tensor | None = None
    #: Whether such queries give zeros. In stock's local attention they attend evenly to all keys.
    blind_give_zeros: bool = False
    #: With `causal` or a causal `window`, limits each query to its own document.
    documents: Lengths | None = None
    #: Whether it comes from the mask type alone, because the caller gave no tensor.
    implied: bool = False
    #: Whether the call is on packed documents, whose lengths change from batch to batch.
    packed: bool = False

    @property
    def reach(self) -> Window:
        """The window that is equivalent to this mask within a document, unless it is a matrix."""
        before, after = self.window or (CAUSAL if self.causal else EVERYTHING)
        return max(before, -1), max(after, -1)

    def of_heads(self, heads: range) -> Mask:
        return self._narrowed(1, heads)

    def of_rows(self, rows: range) -> Mask:
        return self._narrowed(2, rows)

    def _narrowed(self, dim: int, run: range) -> Mask:
        def narrow(matrix: Tensor | None) -> Tensor | None:
            if matrix is None or matrix.size(dim) == 1:
                return matrix
            return matrix.narrow(dim, run.start, len(run))

        if self.allowed is None:
            return self
        return replace(self, allowed=narrow(self.allowed), blind=narrow(self.blind))

    def without_blind(self, output: Tensor) -> Tensor:
        """Zeroes the rows of fully masked queries in `[sequence, batch, heads x size]`."""
        if self.blind is None or not self.blind_give_zeros:
            return output
        blind = self.blind.permute(2, 0, 1, 3)
        return output.unflatten(2, (blind.size(2), -1)).masked_fill(blind, 0).flatten(2)

    def hidden(self, grid: Grid, device: torch.device) -> Tensor:
        """Returns the mask as a 4-D matrix, True for the keys that a query cannot see."""
        if self.allowed is not None:
            return ~self.allowed if self.blind is None else ~self.allowed | self.blind
        outside = grid.outside(self.reach, device)[None, None]
        if self.documents is None:
            return outside
        return outside | hidden_keys(self.documents, grid.positions(device)[:, 0])


def own_rows(masked: Tensor, grid: Grid) -> Tensor:
    """Validates a user's mask, and returns it in 4-D with only the rows of this rank's queries."""
    if masked.dtype != torch.bool:
        raise TypeError(
            f"attention_mask is {masked.dtype}; it must be torch.bool, True where a key is hidden."
        )
    spans, keys = grid.spans, grid.keys
    if len(spans) > 1 and masked.shape[-2:] == (keys, keys):  # It has all ranks' queries.
        masked = torch.cat([masked[..., span.start : span.stop, :] for span in spans], dim=-2)
    sizes = zip(reversed(masked.shape), (keys, grid.queries), strict=False)
    if masked.dim() > 4 or any(size not in (1, full) for size, full in sizes):
        raise ValueError(
            f"attention_mask has shape {tuple(masked.shape)}; it must broadcast to "
            f"[batch, heads, {grid.queries}, {keys}], over the whole sequence."
        )
    return masked[(None,) * (4 - masked.dim())]


def from_matrix(
    hidden: Tensor, window: Window | None, grid: Grid, blind_give_zeros: bool = False
) -> Mask:
    """Builds a mask that hides the keys marked in `hidden` and those outside the window.

    It spends one host sync to recognise causal and empty masks, which need no matrix.
    """
    facts = [hidden.any(), hidden.all(-1).any()]
    if hidden.shape[-2:] == (grid.queries, grid.keys) and grid.queries <= grid.keys:
        facts.append((hidden == grid.outside(CAUSAL, hidden.device)).all())
    hides_any, has_blind, *is_causal = torch.stack(facts).tolist()
    if not hides_any:
        return Mask(window=window)
    if any(is_causal):
        return Mask(window=(window[0], 0)) if window else Mask(causal=True)
    if window:
        hidden = hidden | grid.outside(window, hidden.device)
    if not (has_blind or window):
        return Mask(allowed=~hidden)
    blind = hidden.all(-1, keepdim=True)
    return Mask(allowed=~hidden | blind, blind=blind, blind_give_zeros=blind_give_zeros)


def band_mask(queries: int, keys: int, first: int, last: int, like: Tensor) -> Mask:
    """Returns a mask in which query `i` sees the keys from `i + first` to `i + last`."""

    def band() -> Mask:
        everything = like.new_ones(1, 1, queries, keys, dtype=torch.bool)
        return Mask(allowed=everything.triu_(first).tril_(last))

    return cached_for((), (queries, keys, first, last), band)


class Packing(Protocol):
    """Megatron's `PackedSeqParams`."""

    qkv_format: str
    cu_seqlens_q: Tensor
    cu_seqlens_q_padded: Tensor | None


def read_bounds(packing: Packing) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Returns the documents' cumulative lengths, without their padding and with it."""
    ends, padded = tuple(on_host(packing.cu_seqlens_q).tolist()), packing.cu_seqlens_q_padded
    return ends, ends if padded is None else tuple(on_host(padded).tolist())


def lengths_and_padding(
    ends: Sequence[int], padded_ends: Sequence[int], tokens: int
) -> list[tuple[int, int]]:
    """Returns the token count and the trailing padding of each document that has any rows."""
    padded = list(padded_ends)
    padded[-1] = tokens if padded[-1] <= tokens else -1
    lengths = [stop - start for start, stop in pairwise(ends)]
    documents = [(n, b - a - n) for n, (a, b) in zip(lengths, pairwise(padded), strict=True)]
    if padded[0] != 0 or min(min(document) for document in documents) < 0:
        raise ValueError(
            f"cu_seqlens_q is {list(ends)}; it must rise from 0 and, with any padding, stay "
            f"within the {tokens} tokens of the whole sequence."
        )
    return [document for document in documents if sum(document)]
