"""`Entry`, one of Megatron's tensors with the Hugging Face tensors that it is made from."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from mindspeed_tp.hf.tensors import Shapes
from mindspeed_tp.hf.transforms import Transform
from mindspeed_tp.layout import ModelShape


@dataclass(frozen=True)
class Entry:
    """One layer's (or one expert's) part of a Megatron tensor, with its Hugging Face tensors."""

    #: The key in a checkpoint.
    key: str
    #: The numbers of layers and of experts that the key stacks along its leading axes.
    stack: tuple[int, ...]
    #: This entry's index along those axes.
    place: tuple[int, ...]
    shape: tuple[int, ...]
    #: The Hugging Face tensors that it is made from.
    names: tuple[str, ...]
    #: The expert's index in those tensors, if they hold all experts of the layer.
    row: int | None
    transform: Transform = field(compare=False)
    model: ModelShape = field(compare=False)
    #: The rows of each section, if a checkpoint stores the tensor in sections.
    sections: dict[str, int] = field(default_factory=dict, compare=False)
    #: If it is one section: its first row in the whole tensor.
    start: int | None = None

    def stacked(self, layer: int, layers: int) -> Entry:
        """Returns the entry as one of `layers` that share its key."""
        return replace(self, stack=(layers, *self.stack), place=(layer, *self.place))

    def parts(self) -> list[Entry]:
        starts = accumulate(self.sections.values(), initial=0)
        return [
            replace(
                self,
                key=f"{self.key}.{name}",
                shape=(rows, *self.shape[1:]),
                start=start,
                sections={},
            )
            for (name, rows), start in zip(self.sections.items(), starts, strict=False)
        ] or [self]

    def split(self, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
        return zip(self.names, self.transform.split(tensor, self.model), strict=True)

    def hf_shapes(self) -> Shapes:
        experts = () if self.row is None else self.stack[-1:]
        shapes = _split_shapes(self.transform, self.shape, self.model)
        return {name: (*experts, *shape) for name, shape in zip(self.names, shapes, strict=True)}


@lru_cache
def _split_shapes(transform: Transform, shape: tuple[int, ...], model: ModelShape) -> list[Any]:
    return [part.shape for part in transform.split(torch.empty(shape, device="meta"), model)]


def as_stored(entries: Iterable[Entry]) -> list[Entry]:
    """Returns the entries with one for each section, since those have keys of their own."""
    return [part for entry in entries for part in entry.parts()]
