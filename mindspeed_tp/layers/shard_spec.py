"""`ShardSpec`, the one description of how a parameter is split over its ranks."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from mindspeed_tp.layers import quantized
from mindspeed_tp.layout import Split, axes


@dataclass(frozen=True)
class ShardSpec:
    """Says which part of the whole tensor each rank holds. Make one with `rows` or `columns`."""

    #: The dimension that is split.
    dim: int
    #: For each rank, the ranges along `dim` that are concatenated to form its shard.
    ranges: tuple[tuple[range, ...], ...]
    #: The name and the size of each section along `dim`, if there are several.
    sections: dict[str, int] = field(default_factory=dict)
    #: The ranks' process group, and the layout's axis, if any. Both are set as the layer is built.
    group: Any = None
    axis: str = axes.ANY
    #: Whether stock's code made these shards, so that they need no special handling.
    is_stock: bool = False

    def __deepcopy__(self, memo: dict) -> ShardSpec:
        return self  # It never changes, and its process group cannot be copied.

    @cached_property
    def split(self) -> Split:
        """The size of each rank's shard along `dim`."""
        return Split(tuple(sum(map(len, ranges)) for ranges in self.ranges))

    @property
    def own(self) -> tuple[range, ...]:
        return self.ranges[self.group.rank()]

    @property
    def own_size(self) -> int:
        return self.split.sizes[self.group.rank()]

    @property
    def is_consecutive(self) -> bool:
        """Whether the shards, end to end in rank order, are the whole tensor."""
        return self.ranges == rows(self.split).ranges

    def whole_shape(self, shard: Tensor) -> torch.Size:
        return self._resized(shard, self.split.total)

    def shard(self, whole: Tensor) -> Tensor:
        """Returns a copy of this rank's part of `whole`."""
        pieces = [whole.narrow(self.dim, each.start, len(each)) for each in self.own]
        return torch.cat(pieces, self.dim)

    @torch.no_grad()
    def gather(self, own: Tensor) -> Tensor:
        """Returns the whole tensor, from each rank's shard `own`. All ranks of the group call it.

        One shard travels at a time, so that it needs little more memory than the result.
        """
        own = quantized.plain(own)
        whole = own.new_empty(self.whole_shape(own))
        for rank, ranges in enumerate(self.ranges):
            if not any(ranges):  # HCCL takes no empty tensor.
                continue
            if rank == self.group.rank():
                shard = own.detach().cuda().contiguous()
            else:
                shape = self._resized(own, self.split.sizes[rank])
                shard = own.new_empty(shape, device=torch.cuda.current_device())
            dist.broadcast(shard, group_src=rank, group=self.group)
            pieces = shard.split([len(each) for each in ranges], self.dim)
            for place, piece in zip(ranges, pieces, strict=True):
                whole.narrow(self.dim, place.start, len(place)).copy_(piece)
        return whole

    def _resized(self, tensor: Tensor, size: int) -> torch.Size:
        return torch.Size((*tensor.shape[: self.dim], size, *tensor.shape[self.dim + 1 :]))


def rows(split: Split | None = None, /, **sections: Split) -> ShardSpec:
    """Splits dimension 0: `rows(heads)`, or section by section as in `rows(gate=ffn, up=ffn)`.

    The sections lie end to end in the whole tensor, and may differ in size. A rank's shard has its
    part of each section, in the same order.
    """
    return _along(0, split, sections)


def columns(split: Split | None = None, /, **sections: Split) -> ShardSpec:
    """Splits dimension 1, as `rows` does dimension 0."""
    return _along(1, split, sections)


def strided(dim: int, split: Split, stride: int) -> ShardSpec:
    """Returns the spec for Megatron's `stride`: that many sections, each split by `split`."""
    return _along(dim, None, {str(section): split for section in range(stride)})


def _along(dim: int, only: Split | None, sections: dict[str, Split]) -> ShardSpec:
    if bool(only) == bool(sections):
        raise TypeError("Give either one split, or a split for each section by its name.")
    splits = [only] if only else list(sections.values())
    offsets = list(accumulate((each.total for each in splits), initial=0))
    ranges = tuple(
        tuple(
            range(offset + each.starts[rank], offset + each.starts[rank] + each.sizes[rank])
            for each, offset in zip(splits, offsets, strict=False)
        )
        for rank in range(splits[0].ranks)
    )
    sizes = {name: each.total for name, each in sections.items()} if len(splits) > 1 else {}
    return ShardSpec(dim, ranges, sizes)
