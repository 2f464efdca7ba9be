"""Finds a layer's split from a width, for Megatron's functions that are given only a tensor.

A model's logits are padded to the same width on all ranks. That padding is the "spare columns".
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from enum import Enum, auto
from typing import NamedTuple

from mindspeed_tp.errors import UnsupportedError
from mindspeed_tp.layout.split import Split, logits_width


class FeatureKind(Enum):
    #: A model's vocabulary. Its logits are equally wide on all ranks.
    VOCABULARY = auto()
    #: A column layer or an embedding that was built directly. It may be a user's output head.
    DIRECT = auto()
    #: Features that are never logits, such as those inside attention or an MLP.
    INNER = auto()
    #: A tensor that a user's code has scattered, and whose shards are as wide as a model's logits.
    SCATTERED = auto()


_MAY_BE_LOGITS = FeatureKind.VOCABULARY, FeatureKind.DIRECT


class FeatureSplit(NamedTuple):
    """The split of one layer's features, and what those features are."""

    split: Split
    kind: FeatureKind

    @classmethod
    def of_vocabulary(cls, tokens: int, ranks: int) -> FeatureSplit:
        return cls(Split.of_vocabulary(tokens, ranks), FeatureKind.VOCABULARY)

    @property
    def widths(self) -> tuple[int, ...]:
        """The width of each rank's activations, with any spare columns."""
        split = self.split
        if self.kind is FeatureKind.VOCABULARY:
            return (logits_width(split.total, split.ranks),) * split.ranks
        return split.sizes

    @property
    def has_spare_columns(self) -> bool:
        return self.widths != self.split.sizes


class SplitRegistry:
    """The splits of all layers that were built on one group. An ambiguous width raises an error.

    All ranks of the group build the same layers, so they all get the same answers.
    """

    def __init__(self) -> None:
        self._layers: Counter[FeatureSplit] = Counter()
        #: Whether the group has gathered some model's logits.
        self._has_gathered_logits = False

    def __bool__(self) -> bool:
        return bool(self._layers)

    def record(self, entry: FeatureSplit) -> None:
        self._layers[entry] += 1

    def withdraw(self, entry: FeatureSplit) -> None:
        """Undoes one `record`, for a layer that is being resharded."""
        self._layers -= Counter([entry])

    def record_gather(self, width: int) -> None:
        if not self._has_gathered_logits:
            self._has_gathered_logits = any(
                width in c.widths for c in self._of(FeatureKind.VOCABULARY)
            )

    def record_scatter(self, entry: FeatureSplit) -> None:
        """Records a scattered tensor, so that its shards are not mistaken for padded logits."""
        vocabularies = self._of(FeatureKind.VOCABULARY)
        if entry.split.even and any(_disagree(each, entry) for each in vocabularies):
            self._layers[FeatureSplit(entry.split, FeatureKind.SCATTERED)] = 1

    def of_whole(self, total: int, ranks: int) -> FeatureSplit:
        """Returns the split of `total` features that lines up with the layers of that size."""
        found = {(e.split, e.widths): e for e in self._layers if e.split.total == total}
        if len(found) > 1:
            hint = "Slice the tensor yourself, by mindspeed_tp.sharding.rows of the layer's weight"
            raise _ambiguous(f"a tensor of {total} features", found.values(), hint)
        return next(
            iter(found.values()), FeatureSplit(Split.balanced(total, ranks), FeatureKind.DIRECT)
        )

    def of_vocabulary(self, tokens: int, ranks: int) -> Split:
        """Returns the split of the embedding or output layer with `tokens` rows, or the default."""
        found = {c.split: c for c in self._of(*_MAY_BE_LOGITS) if c.split.total == tokens}
        if len(found) > 1:
            hint = "Take the range from the embedding's vocab_start_index and vocab_end_index"
            raise _ambiguous(f"a vocabulary of {tokens}", found.values(), hint)
        return next(iter(found), Split.of_vocabulary(tokens, ranks))

    def first_token(self, width: int, rank: int) -> int:
        """Returns the first token id of logits, or of a weight, that are `width` wide on `rank`."""
        found = {}
        for entry in self._of(*_MAY_BE_LOGITS):
            if entry.kind is FeatureKind.VOCABULARY and width == entry.widths[rank]:
                found[rank * width] = entry
            elif width == entry.split.sizes[rank]:
                found[entry.split.starts[rank]] = entry
        if len(found) > 1:
            hint = "For a model's logits, take the first token to be rank x width"
            raise _ambiguous(f"a shard of {width} tokens", found.values(), hint)
        return next(iter(found), rank * width)

    def without_spare_columns(self, width: int) -> Split | None:
        """Returns the split without padding, if shards of this `width` on all ranks are padded."""
        found = {entry.split: entry for entry in self._layers if set(entry.widths) == {width}}
        if len(found) > 1:
            hint = (
                "Gather logits with runtime_gather_output=True, and other features with "
                "torch.distributed.all_gather"
            )
            raise _ambiguous(f"a shard of {width} features", found.values(), hint)
        return next((split for split in found if not split.even), None)

    def classes_in(self, width: int, rank: int, vocabulary: FeatureSplit | None = None) -> int:
        """Returns how many of `width` logits are not padding. `vocabulary` is their model's."""
        vocabularies = [vocabulary] if vocabulary else self._of(FeatureKind.VOCABULARY)
        scattered = () if vocabulary else (FeatureKind.SCATTERED,)
        heads = self._of(FeatureKind.DIRECT, *scattered)
        classes = width
        for padded in (entry for entry in vocabularies if entry.has_spare_columns):
            for other in (*vocabularies, *heads):
                # Each rank that may hold a shard of either refuses, so that none waits for another.
                applies = width in (*padded.widths, *padded.split.sizes, *other.widths)
                if applies and _disagree(padded, other):
                    hint = (
                        "Change one of those sizes, or give a model's logits to its "
                        "compute_language_model_loss"
                    )
                    raise _ambiguous(f"a shard of {width} logits", (padded, other), hint)
            if width == padded.widths[rank]:
                classes = padded.split.sizes[rank]
        return classes

    def may_be_unequal(self, width: int) -> bool:
        """Whether a user's output head has unequal shards, of which one is `width` wide."""
        return any(width in e.widths and not e.split.even for e in self._of(FeatureKind.DIRECT))

    def are_gathered(self, width: int, rank: int, vocabulary: FeatureSplit) -> bool:
        """Whether a model's loss has been given whole logits, perhaps trimmed, and not a shard."""
        tokens, shard = vocabulary.split.total, vocabulary.widths[rank]
        heads = [entry.widths[rank] for entry in self._of(FeatureKind.DIRECT)]
        if width != tokens and width in (shard, vocabulary.split.sizes[rank], *heads):
            return False
        known = self._of(*_MAY_BE_LOGITS)
        fits_a_shard = any(width in entry.widths for entry in known)
        # Trimming takes off padding, which leaves a width nearer to the vocabulary than to a shard.
        is_trimmed = (shard + tokens) / 2 < width < tokens
        fits_a_whole = is_trimmed or any(entry.split.total == width for entry in known)
        if fits_a_shard != fits_a_whole:
            return fits_a_whole
        if self._has_gathered_logits and (fits_a_whole or width < tokens):
            raise UnsupportedError(
                f"Cannot tell whether {width} logits are a shard, or gathered: the model's shards "
                f"have {shard} of {tokens}. For gathered ones, use "
                "torch.nn.functional.cross_entropy; for shards, mindspeed_tp.layers.cross_entropy."
            )
        return False

    def _of(self, *kinds: FeatureKind) -> list[FeatureSplit]:
        return [entry for entry in self._layers if entry.kind in kinds]


def _disagree(first: FeatureSplit, second: FeatureSplit) -> bool:
    """Whether some rank gets the same width from both, but not the same number of classes."""
    ranks = zip(first.widths, second.widths, first.split.sizes, second.split.sizes, strict=True)
    return any(width == other and size != other_size for width, other, size, other_size in ranks)


def _ambiguous(what: str, entries: Iterable[FeatureSplit], hint: str) -> UnsupportedError:
    listed = " and ".join(str(entry.split.sizes) for entry in entries)
    return UnsupportedError(
        f"Cannot tell which layer {what} belongs to: this tensor-parallel group has layers or "
        f"scattered tensors that are split as {listed}. {hint}."
    )
