"""The cuts of the layers in this process, for calls that are given a width and no layer."""

from __future__ import annotations

import gc
from collections.abc import Callable
from enum import Enum, auto
from functools import cache
from typing import NamedTuple
from weakref import WeakSet

from mindspeed_tp import environment
from mindspeed_tp.errors import UnsupportedError
from mindspeed_tp.layout.split import Split

_ONE_CUT = f"Set {environment.EVEN_LOGITS}=1, so that a vocabulary's cut follows from its size"


class Use(Enum):
    VOCABULARY = auto()
    #: A vocabulary whose logits are as wide as its largest shard on all ranks.
    PADDED_VOCABULARY = auto()
    #: Inside attention or an MLP.
    INNER = auto()
    #: A layer that chose its own cut: equal shards, or the first ranks taking one more.
    DIRECT = auto()


class Cut(NamedTuple):
    split: Split
    use: Use

    @property
    def padded(self) -> bool:
        return self.use is Use.PADDED_VOCABULARY

    def width(self, rank: int) -> int:
        """Of the tensors that it gives `rank`."""
        return self.split.largest if self.padded else self.split.sizes[rank]


class _Claim:
    """Lives as long as its layer, or any copy of it."""

    def __deepcopy__(self, memo: object) -> _Claim:
        return self


class Cuts:
    """All ranks must get the same answers, but each collects its garbage when it likes.

    So a cut outlives its layers until it is in the way of another, and all ranks then collect.
    """

    def __init__(self) -> None:
        self._owners: dict[Cut, WeakSet[_Claim]] = {}
        self._has_news = False

    def note(self, owner: object, split: Split, use: Use) -> None:
        claim = vars(owner).setdefault("_claim_on_cut", _Claim())
        self._owners.setdefault(Cut(split, use), WeakSet()).add(claim)
        self._has_news = True

    def of_whole(self, total: int, ranks: int) -> Cut:
        """How to cut `total` features so that they line up with the layers of that size."""
        default = Cut(Split.balanced(total, ranks), Use.DIRECT)
        if default.split.even:
            return default

        def find() -> list[Cut]:
            cuts = [cut for cut in self._on(ranks) if cut.split.total == total]
            return list({(cut.split, cut.padded): cut for cut in cuts}.values())

        cuts = self._current(find)
        if not cuts:
            return default
        if default in self._owners and not any(cut.padded for cut in cuts):
            if len(cuts) > 1:
                _warn_of_two_cuts(default.split)
            return default
        return self._only(find, f"{total} features", f"{_ONE_CUT}, or slice the tensor yourself")

    def of_vocabulary(self, total: int, ranks: int) -> Split | None:
        def find() -> list[Cut]:
            cuts = [cut for cut in self._vocabularies(ranks) if cut.split.total == total]
            return list({cut.split: cut for cut in cuts}.values())

        way_out = "Take the range from the embedding's vocab_start_index and vocab_end_index"
        return self._only(find, f"a vocabulary of {total}", way_out).split if find() else None

    def first_token(self, width: int, rank: int, ranks: int) -> int:
        """Of the vocabulary shard that is `width` wide on `rank`."""

        def find() -> list[Cut]:
            cuts = self._vocabularies(ranks)
            fitting = [cut for cut in cuts if width in (cut.width(rank), cut.split.sizes[rank])]
            return list({cut.split.starts[rank]: cut for cut in fitting}.values())

        way_out = f"{_ONE_CUT}, or take the start from the embedding's vocab_start_index"
        if find():
            return self._only(find, f"a shard of {width} tokens", way_out).split.starts[rank]
        for cut in self._vocabularies(ranks):
            if width in cut.split.sizes:
                raise UnsupportedError(
                    f"A vocabulary of {cut.split.total} is cut as {cut.split.sizes}, so rank "
                    f"{rank} has no shard of {width} tokens. {way_out}."
                )
        return rank * width

    def without_padding(self, width: int, rank: int, ranks: int) -> Split | None:
        """The true shards, if a tensor that is `width` wide on `rank` holds padded logits."""

        def find() -> list[Cut]:
            cuts = [cut for cut in self._on(ranks) if cut.width(rank) == width]
            return list({cut.padded and cut.split: cut for cut in cuts}.values())

        if not any(cut.padded for cut in find()):
            return None
        way_out = "Cut the logits' spare columns off yourself, or change one of those sizes"
        cut = self._only(find, f"a shard of {width} features", way_out)
        return cut.split if cut.padded else None

    def _on(self, ranks: int) -> list[Cut]:
        return [cut for cut in self._owners if cut.split.ranks == ranks]

    def _vocabularies(self, ranks: int) -> list[Cut]:
        """An answer about them needs no agreement, so the living ones are enough."""
        return [cut for cut in self._on(ranks) if cut.use is not Use.INNER and self._owners[cut]]

    def _current(self, find: Callable[[], list[Cut]]) -> list[Cut]:
        if self._has_news and len(find()) > 1:
            self._forget_the_dead()
        return find()

    def _only(self, find: Callable[[], list[Cut]], what: str, way_out: str) -> Cut:
        before = find()
        if len(before) > 1:
            self._forget_the_dead()
        cuts = find() or before[-1:]
        if len(cuts) > 1:
            raise UnsupportedError(
                f"Cannot tell which layer {what} belongs to: this process has the cuts "
                f"{' and '.join(str(cut.split.sizes) for cut in cuts)}. {way_out}."
            )
        return cuts[0]

    def _forget_the_dead(self) -> None:
        gc.collect()
        self._owners = {cut: owners for cut, owners in self._owners.items() if owners}
        self._has_news = False


@cache
def _warn_of_two_cuts(split: Split) -> None:
    environment.warn_once_per_job(
        f"mindspeed-tp scatters {split.total} features as {split.sizes}, to suit a layer that was "
        "built directly. A model in this process cuts that size otherwise; to match the model, "
        "slice the tensor yourself."
    )


cuts = Cuts()
