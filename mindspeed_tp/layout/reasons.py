"""Why a model gets the unaligned layers, in words that an error message can pass on."""

from __future__ import annotations

from typing import NamedTuple

from mindspeed_tp.layout import axes
from mindspeed_tp.layout.split import Split

_DIVIDE = "choose a tensor-parallel size that divides every size"


class Reason(NamedTuple):
    """One reason for the unaligned layers. By default it is a size that does not divide."""

    text: str
    #: The axis whose layers must be unaligned ones.
    axis: str = axes.ANY
    #: How the user can remove this reason. A part of the model's architecture has no hint.
    hint: str = _DIVIDE

    @classmethod
    def of_sequence(cls, length: int) -> Reason:
        return cls(f"a sequence of {length}", axes.TOKENS)


class Reasons(NamedTuple):
    """All the reasons that apply to a model or a layer on `ranks` tensor-parallel ranks."""

    items: tuple[Reason, ...]
    ranks: int

    @classmethod
    def of_shards(cls, split: Split) -> Reasons:
        """Returns the reasons of a layer outside a model: its shards' sizes, if unequal."""
        return cls(() if split.even else (Reason(f"shards of {split.sizes}"),), split.ranks)

    @classmethod
    def of_sequence(cls, length: int, ranks: int) -> Reasons:
        return cls((Reason.of_sequence(length),), ranks)

    def where(self) -> str:
        """Completes the sentence "X is not supported ..."."""
        if not self.items:
            return "on the unaligned layers"
        listed = f"{', '.join(reason.text for reason in self.items)} on {self.ranks} ranks"
        if any(reason.hint == _DIVIDE for reason in self.items):
            return f"with uneven shards ({listed})"
        return f"on the unaligned layers (chosen for {listed})"

    def hint(self) -> str:
        return " and ".join(dict.fromkeys(reason.hint for reason in self.items if reason.hint))
