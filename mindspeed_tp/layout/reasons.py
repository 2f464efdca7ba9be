"""Why a model has left stock's path, in words that a refusal can pass on."""

from __future__ import annotations

from typing import NamedTuple

from mindspeed_tp.layout.split import Split

_DIVIDE = "choose a tensor-parallel size that divides every size"


class Reason(NamedTuple):
    """Without a `hint` of its own, a size that does not divide."""

    text: str
    hint: str = _DIVIDE

    @classmethod
    def of_sequence(cls, length: int) -> Reason:
        return cls(f"a sequence of {length}")

    @classmethod
    def of_experts(cls, number: int, ranks: int) -> Reason:
        hint = "choose an expert-parallel size that divides the experts"
        return cls(f"{number} experts at expert-parallel size {ranks}", hint)


class Setting(NamedTuple):
    """A refused option: its key in the table of refusals, and how the user turned it on."""

    key: str
    text: str


class Reasons(NamedTuple):
    """All reasons together. Stock's path is open only once each of them is gone."""

    items: tuple[Reason, ...]
    ranks: int

    @classmethod
    def of_shards(cls, split: Split) -> Reasons:
        """For a layer, which knows only its own. If they are equal, the reason lies elsewhere."""
        return cls(() if split.even else (Reason(f"shards of {split.sizes}"),), split.ranks)

    @classmethod
    def of_sequence(cls, length: int, ranks: int) -> Reasons:
        return cls((Reason.of_sequence(length),), ranks)

    def where(self) -> str:
        if not self.items:
            return "on the unaligned layers"
        listed = f"{', '.join(reason.text for reason in self.items)} on {self.ranks} ranks"
        if any(reason.hint == _DIVIDE for reason in self.items):
            return f"with uneven shards ({listed})"
        return f"on the unaligned layers (chosen for {listed})"

    def hint(self) -> str:
        return " and ".join(dict.fromkeys(reason.hint for reason in self.items))
