"""The cuts of one group's layers, for calls that are given a width and no layer."""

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
    #: A column layer or an embedding that was built directly. It may be a head of the user's.
    DIRECT = auto()
    #: Features that are never logits, such as those inside attention or an MLP.
    INNER = auto()
    #: A tensor that a program has scattered, and whose shards are as wide as a model's logits.
    SCATTERED = auto()


class FeatureSplit(NamedTuple):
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
    """Each cut is recorded when its layer is built, and never expires.

    All ranks of the group build the same layers, so they all get the same answers.
    """

    def __init__(self) -> None:
        self._layers: Counter[FeatureSplit] = Counter()
        #: Whether the group has gathered some model's logits.
        self._has_gathered_logits = False

    def __bool__(self) -> bool:
        return bool(self._layers)

    def record(self, cut: FeatureSplit) -> None:
        self._layers[cut] += 1

    def withdraw(self, cut: FeatureSplit) -> None:
        """Takes back one record, for a layer that is being cut anew."""
        self._layers -= Counter([cut])

    def record_gather(self, width: int) -> None:
        if not self._has_gathered_logits:
            self._has_gathered_logits = any(
                width in c.widths for c in self._of(FeatureKind.VOCABULARY)
            )

    def record_scatter(self, cut: FeatureSplit) -> None:
        """Its shards must not be taken for logits later, and so lose their last columns."""
        vocabularies = self._of(FeatureKind.VOCABULARY)
        if cut.split.even and any(_disagree(each, cut) for each in vocabularies):
            self._layers[FeatureSplit(cut.split, FeatureKind.SCATTERED)] = 1

    def of_whole(self, total: int, ranks: int) -> FeatureSplit:
        """How to cut `total` features so that they line up with the layers of that size."""
        found = {(cut.split, cut.widths): cut for cut in self._layers if cut.split.total == total}
        if len(found) > 1:
            hint = "Slice the tensor yourself, by mindspeed_tp.sharding.rows of the layer's weight"
            raise _ambiguous(f"a tensor of {total} features", found.values(), hint)
        return next(
            iter(found.values()), FeatureSplit(Split.balanced(total, ranks), FeatureKind.DIRECT)
        )

    def of_vocabulary(self, tokens: int, ranks: int) -> Split:
        """A model's cut, unless only layers that were built directly have that size."""
        found = {
            c.split: c
            for c in self._of(FeatureKind.VOCABULARY, FeatureKind.DIRECT)
            if c.split.total == tokens
        }
        if len(found) > 1:
            hint = "Take the range from the embedding's vocab_start_index and vocab_end_index"
            raise _ambiguous(f"a vocabulary of {tokens}", found.values(), hint)
        return next(iter(found), Split.of_vocabulary(tokens, ranks))

    def first_token(self, width: int, rank: int) -> int:
        """Where the logits, or the rows of a weight, begin that are `width` wide on `rank`."""
        found = {}
        for cut in self._of(FeatureKind.VOCABULARY, FeatureKind.DIRECT):
            if cut.kind is FeatureKind.VOCABULARY and width == cut.widths[rank]:
                found[rank * width] = cut
            elif width == cut.split.sizes[rank]:
                found[cut.split.starts[rank]] = cut
        if len(found) > 1:
            hint = "For a model's logits, take the first token to be rank x width"
            raise _ambiguous(f"a shard of {width} tokens", found.values(), hint)
        return next(iter(found), rank * width)

    def without_spare_columns(self, width: int) -> Split | None:
        """The true shards, if features that are `width` wide on all ranks have spare columns."""
        found = {cut.split: cut for cut in self._layers if set(cut.widths) == {width}}
        if len(found) > 1:
            hint = (
                "Gather logits with runtime_gather_output=True, and other features with "
                "torch.distributed.all_gather"
            )
            raise _ambiguous(f"a shard of {width} features", found.values(), hint)
        return next((split for split in found if not split.even), None)

    def classes_in(self, width: int, rank: int, vocabulary: FeatureSplit | None = None) -> int:
        """How many columns of a rank's logits are not spare. `vocabulary` is their model's."""
        vocabularies = [vocabulary] if vocabulary else self._of(FeatureKind.VOCABULARY)
        heads = (
            self._of(FeatureKind.DIRECT)
            if vocabulary
            else self._of(FeatureKind.DIRECT, FeatureKind.SCATTERED)
        )
        classes = width
        for padded in (cut for cut in vocabularies if cut.has_spare_columns):
            for other in (*vocabularies, *heads):
                # Each rank that may hold a shard of either refuses, so that none waits for another.
                is_met = width in (*padded.widths, *padded.split.sizes, *other.widths)
                if is_met and _disagree(padded, other):
                    hint = (
                        "Change one of those sizes, or give a model's logits to its "
                        "compute_language_model_loss"
                    )
                    raise _ambiguous(f"a shard of {width} logits", (padded, other), hint)
            if width == padded.widths[rank]:
                classes = padded.split.sizes[rank]
        return classes

    def may_be_unequal(self, width: int) -> bool:
        """Whether a head of the user's gives some rank `width` logits, and another rank not."""
        return any(
            width in cut.widths and not cut.split.even for cut in self._of(FeatureKind.DIRECT)
        )

    def are_gathered(self, width: int, rank: int, vocabulary: FeatureSplit) -> bool:
        """Whether a model's loss has been given whole logits, perhaps trimmed, and not a shard."""
        tokens, shard = vocabulary.split.total, vocabulary.widths[rank]
        heads = [cut.widths[rank] for cut in self._of(FeatureKind.DIRECT)]
        if width != tokens and width in (shard, vocabulary.split.sizes[rank], *heads):
            return False
        known = self._of(FeatureKind.VOCABULARY, FeatureKind.DIRECT)
        fits_a_shard = any(width in cut.widths for cut in known)
        # Trimming takes off padding, which leaves a width nearer to the vocabulary than to a shard.
        is_trimmed = (shard + tokens) / 2 < width < tokens
        fits_a_whole = is_trimmed or any(cut.split.total == width for cut in known)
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
        return [cut for cut in self._layers if cut.kind in kinds]


def _disagree(first: FeatureSplit, second: FeatureSplit) -> bool:
    """Whether some rank gets the same width from both, but not the same number of classes."""
    ranks = zip(first.widths, second.widths, first.split.sizes, second.split.sizes, strict=True)
    return any(width == other and size != other_size for width, other, size, other_size in ranks)


def _ambiguous(what: str, cuts: Iterable[FeatureSplit], hint: str) -> UnsupportedError:
    listed = " and ".join(str(cut.split.sizes) for cut in cuts)
    return UnsupportedError(
        f"Cannot tell which layer {what} belongs to: this tensor-parallel group has layers or "
        f"scattered tensors that are cut as {listed}. {hint}."
    )
