"""Interprets attention masks, as Megatron's local attention or Transformer Engine (TE) does."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
import torch.distributed as dist
from megatron.core.transformer.enums import AttnMaskType
from torch import Tensor

from mindspeed_tp.errors import UnsupportedError
from mindspeed_tp.ops.attention.document_mask import DocumentMask
from mindspeed_tp.ops.attention.masks import (
    CAUSAL,
    Grid,
    Mask,
    Window,
    from_matrix,
    own_rows,
)
from mindspeed_tp.ops.pass_cache import cached_for

_CAUSAL_TYPES = ("causal", "causal_bottom_right", "padding_causal")
_PADDING_TYPES = ("padding", "padding_causal")
_TYPES = (*_CAUSAL_TYPES, "padding", "arbitrary", "no_mask")
#: With any other type, TE's fused kernels do not look at the mask.
_TYPES_THAT_NEED_THEIR_MASK = (*_PADDING_TYPES, "arbitrary")


def is_causal(kind: object) -> bool:
    return isinstance(kind, AttnMaskType) and kind._name_ in _CAUSAL_TYPES  # `name` is slower.


def checked(kind: object) -> AttnMaskType:
    if not isinstance(kind, AttnMaskType) or kind._name_ not in _TYPES:
        raise UnsupportedError(
            f"attn_mask_type is {kind!r}. Use one of AttnMaskType's {', '.join(_TYPES)}."
        )
    return kind


@dataclass(frozen=True)
class MaskRules(ABC):
    """Turns one layer's `attention_mask` and `attn_mask_type` into a `Mask`."""

    window: Window | None

    @abstractmethod
    def kind(self, built: AttnMaskType, called: AttnMaskType | None, cached: bool) -> AttnMaskType:
        """Chooses between the layer's type and the call's. `cached` means a KV cache is in use."""

    def without_tensor(self, kind: AttnMaskType) -> Mask:
        return Mask(window=self.window) if self.window else Mask(causal=is_causal(kind))

    @abstractmethod
    def _ignores_tensor(self, kind: AttnMaskType) -> bool: ...

    @abstractmethod
    def _with_tensor(self, masked: Tensor, kind: AttnMaskType, grid: Grid, batch: int) -> Mask: ...

    def read(self, masked: Tensor | None, kind: AttnMaskType, grid: Grid, batch: int) -> Mask:
        if is_causal(kind) and grid.queries > grid.keys:
            raise UnsupportedError(
                f"attn_mask_type {kind.name} needs a key for each query, but there are "
                f"{grid.queries} queries and {grid.keys} keys. Use the type padding."
            )
        if masked is None:
            return replace(self.without_tensor(kind), implied=True)
        if not isinstance(masked, Tensor):
            raise TypeError(f"attention_mask is a {type(masked).__name__}; give a tensor or None.")
        if self._ignores_tensor(kind):
            return self.without_tensor(kind)
        if isinstance(masked, DocumentMask):
            if _describes(masked, grid, batch):
                return self._with_documents(masked)
            # Context-parallel peers may have only lengths, and would not join an all-reduce.
            masked, grid = masked.matrix(), grid._replace(peers=None)
        how = self, kind, grid, batch
        return cached_for([masked], how, lambda: self._with_tensor(masked, kind, grid, batch))

    def _with_documents(self, masked: DocumentMask) -> Mask:
        """Returns the same mask as `_with_tensor`, from the documents' lengths alone."""
        documents = masked.lengths if max(map(len, masked.lengths)) > 1 else None
        plain = Mask(window=(self.window[0], 0)) if self.window else Mask(causal=True)
        return replace(plain, documents=documents, packed=documents is not None)

    def in_documents(self, masked: Tensor | None, kind: AttnMaskType) -> Mask:
        """Returns the mask for a packed sequence. As in TE, `masked` itself is not used."""
        if masked is not None and kind.name in ("padding", "arbitrary"):
            raise UnsupportedError(
                f"A packed sequence takes no attention_mask, so with the type {kind.name} each "
                "token would see its whole document. Pass None if you want that, or a causal type."
            )
        return replace(self.without_tensor(kind), packed=True)


@dataclass(frozen=True)
class LocalRules(MaskRules):
    """Local attention's rules: True hides a key, and a mask or window replaces the causal mask."""

    window_replaces_mask: bool

    def kind(self, built: AttnMaskType, called: AttnMaskType | None, cached: bool) -> AttnMaskType:
        """Ignores the call's type, as stock does, unless that type is causal."""
        return checked(called if called is not None and is_causal(checked(called)) else built)

    def _ignores_tensor(self, kind: AttnMaskType) -> bool:
        return bool(self.window) and self.window_replaces_mask

    def _with_tensor(self, masked: Tensor, kind: AttnMaskType, grid: Grid, batch: int) -> Mask:
        return from_matrix(own_rows(masked, grid), self.window, grid)


@dataclass(frozen=True)
class TERules(MaskRules):
    """TE's rules: a causal type always hides the future, and a query with no key gives zeros."""

    def kind(self, built: AttnMaskType, called: AttnMaskType | None, cached: bool) -> AttnMaskType:
        # With a cache Megatron asks for no mask, which is right only for one query at a time.
        keeps = called is None or (cached and called is AttnMaskType.no_mask)
        return checked(built if keeps else called)

    def without_tensor(self, kind: AttnMaskType) -> Mask:
        if self.window and is_causal(kind):
            return Mask(window=(self.window[0], 0))
        return super().without_tensor(kind)

    def _ignores_tensor(self, kind: AttnMaskType) -> bool:
        return kind is AttnMaskType.no_mask

    def _with_tensor(self, masked: Tensor, kind: AttnMaskType, grid: Grid, batch: int) -> Mask:
        plain = self.without_tensor(kind)
        if masked.numel() == 1:
            return plain
        square = masked.shape in ((grid.keys, grid.keys), (grid.queries, grid.keys))
        if masked.dtype != torch.bool or (masked.dim() <= 2 and not square):
            return _ignored(plain, masked, kind, "does not say which keys it hides")
        if masked.dim() == 3 and len(masked) > 1:
            raise _unclear(masked, kind, "may begin with the batch or with the heads")

        hidden = own_rows(masked, grid)
        own_key = _at_own_keys(hidden, grid)
        facts = _inspect(hidden, own_key, is_causal(kind), grid)
        if not facts.hides_more:
            return plain
        if kind is not AttnMaskType.arbitrary:
            if all(facts.all_hide_themselves):
                return _ignored(plain, masked, kind, "hides every token from itself")
            if any(facts.all_hide_themselves):
                raise _unclear(masked, kind, "hides every token of one sample from itself")
            if facts.shows_only_future:
                raise _unclear(masked, kind, "hides tokens from themselves, but none of the future")
        if masked.dim() == 2 and len(masked) == batch:
            raise _unclear(masked, kind, "may be [batch, keys] or [queries, keys]")
        if kind.name in _PADDING_TYPES and hidden.size(2) == 1:
            hidden = hidden | own_key  # Padding tokens attend to nothing.
        if is_causal(kind):
            hidden = hidden | grid.outside(CAUSAL, hidden.device)
        return from_matrix(hidden, plain.window, grid, blind_give_zeros=True)


@dataclass(frozen=True)
class TECrossRules(TERules):
    """TE's rules for cross attention, where a pair of masks gives the two sequences' padding."""

    def read(self, masked: Tensor | None, kind: AttnMaskType, grid: Grid, batch: int) -> Mask:
        if isinstance(masked, (tuple, list)):
            of_queries, of_keys = masked  # each [batch, 1, 1, tokens]
            masked = cached_for(masked, "pair", lambda: of_queries.mT | of_keys)
        return super().read(masked, kind, grid, batch)

    def _ignores_tensor(self, kind: AttnMaskType) -> bool:
        return kind.name not in _TYPES_THAT_NEED_THEIR_MASK

    def _with_tensor(self, masked: Tensor, kind: AttnMaskType, grid: Grid, batch: int) -> Mask:
        hidden = own_rows(masked, grid)
        if is_causal(kind):
            hidden = hidden | grid.outside(CAUSAL, hidden.device)
        return from_matrix(hidden, None, grid, blind_give_zeros=True)


def _describes(masked: DocumentMask, grid: Grid, batch: int) -> bool:
    """Whether the mask's document lengths fit this batch, and its matrix has not been edited."""
    ranks = grid.peers.size() if grid.peers else 1
    fits = masked.dim() == 4 and (len(masked), masked.size(3)) == (batch, grid.keys)
    is_own = masked.spans in (grid.spans, (range(grid.keys),)) and grid.queries * ranks == grid.keys
    if not (fits and is_own) or DocumentMask.is_unread(masked):
        return fits and is_own
    # Only one rank may have read the matrix, but load balancing needs all to see the same lengths.
    return cached_for([masked.matrix()], "unedited", masked.is_unedited)


def _at_own_keys(hidden: Tensor, grid: Grid) -> Tensor:
    """Returns `[batch, heads, queries, 1]`: whether each query's own key is hidden from it."""
    whole = hidden.expand(-1, -1, grid.queries, grid.keys)
    return whole.gather(3, grid.positions(hidden.device).expand(*whole.shape[:3], 1))


class _Facts(NamedTuple):
    #: Whether the mask hides more than its type does by itself.
    hides_more: bool
    #: Two signs of an inverted mask, in which True means "keep". The first is per sample.
    all_hide_themselves: list[bool]
    shows_only_future: bool


def _inspect(hidden: Tensor, own_key: Tensor, causal: bool, grid: Grid) -> _Facts:
    if hidden.size(2) == 1:  # One row applies to all queries.
        hides_any, *hide_all = torch.cat([hidden.any()[None], hidden.flatten(1).all(1)]).tolist()
        return _Facts(hides_any, hide_all, shows_only_future=False)
    future = grid.outside(CAUSAL, hidden.device)
    more = hidden & ~future if causal else hidden
    seeing = (~own_key).any(1).flatten(1).sum(1)  # for each sample, the tokens that see themselves
    counts = torch.cat([torch.stack([more.any(), (hidden & future).any()]), seeing]).int()
    queries = grid.queries
    if grid.peers is not None:
        dist.all_reduce(counts, group=grid.peers)
        queries *= grid.peers.size()
    hides_more, hides_future, *see_themselves = counts.tolist()
    # One token of left padding hides no future either.
    shows_only_future = not hides_future and queries - min(see_themselves) > 1
    return _Facts(hides_more > 0, [count == 0 for count in see_themselves], shows_only_future)


def _ignored(plain: Mask, masked: Tensor, kind: AttnMaskType, fault: str) -> Mask:
    if kind.name in _TYPES_THAT_NEED_THEIR_MASK:
        raise _unclear(masked, kind, fault)
    return plain


def _unclear(masked: Tensor, kind: AttnMaskType, fault: str) -> UnsupportedError:
    return UnsupportedError(
        f"With attn_mask_type {kind.name}, an attention_mask of {masked.dtype} and shape "
        f"{tuple(masked.shape)} {fault}. Give None, or a torch.bool mask of shape "
        "[batch, 1, 1, keys] or [batch, 1, queries, keys] that is True where a key is hidden."
    )
