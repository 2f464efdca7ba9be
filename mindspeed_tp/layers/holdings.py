"""Which part of a whole tensor a parameter holds. Its layer knows, and this finds that layer."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import NamedTuple
from weakref import WeakSet, ref

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.nn import Module

from mindspeed_tp.layout import Partition, Split


def take_shard(whole: Tensor, partition: Partition, rank: int, dim: int) -> Tensor:
    pieces = [whole.narrow(dim, rows.start, len(rows)) for rows in partition.ranges[rank]]
    return torch.cat(pieces, dim)


class Holding(NamedTuple):
    dim: int
    partition: Partition
    group: ProcessGroup
    #: Whether it is in an unaligned layer, where code for stock's equal shards goes wrong.
    unaligned: bool = True

    @property
    def rows(self) -> tuple[range, ...]:
        return self.partition.ranges[self.group.rank()]

    def whole_shape(self, own: Tensor) -> torch.Size:
        return _resized(own, self.dim, self.partition.split.total)

    def shard(self, whole: Tensor) -> Tensor:
        return take_shard(whole, self.partition, self.group.rank(), self.dim)

    @torch.no_grad()
    def gather(self, own: Tensor) -> Tensor:
        """One shard travels at a time, so that it needs little more memory than the result."""
        whole = own.new_empty(self.whole_shape(own))
        for rank, ranges in enumerate(self.partition.ranges):
            sizes = [len(rows) for rows in ranges]
            if rank == self.group.rank():
                shard = own.detach().cuda().contiguous()
            else:
                shape = _resized(own, self.dim, sum(sizes))
                shard = own.new_empty(shape, device=torch.cuda.current_device())
            dist.broadcast(shard, group_src=rank, group=self.group)
            for rows, piece in zip(ranges, shard.split(sizes, self.dim), strict=True):
                whole.narrow(self.dim, rows.start, len(rows)).copy_(piece)
        return whole


def _resized(tensor: Tensor, dim: int, size: int) -> torch.Size:
    return torch.Size((*tensor.shape[:dim], size, *tensor.shape[dim + 1 :]))


class _Note:
    """Kept on a layer and not on its parameters, which users save and replace."""

    def __init__(self, layer: Module, holdings: dict[str, Holding]) -> None:
        self.layer, self.holdings = ref(layer), holdings
        _notes.add(self)
        _new_notes.add(self)

    def __deepcopy__(self, memo: dict[int, Module]) -> _Note:
        layer = memo.get(id(self.layer()))
        return self if layer is None else _Note(layer, self.holdings)

    def __reduce__(self) -> tuple[type, tuple]:
        return type(None), ()  # A process group means nothing to another process.


_notes: WeakSet[_Note] = WeakSet()
#: Those that no search has seen yet.
_new_notes: WeakSet[_Note] = WeakSet()
#: Each parameter's module and name, by `_keys`. An entry may be out of date.
_index: dict[object, tuple[ref[Module], str]] = {}


def note(layer: Module, holdings: dict[str, Holding]) -> None:
    vars(layer)["tp_holdings"] = _Note(layer, holdings)


def include_in_index(module: Module) -> None:
    """Makes searches index all parameters within `module`, also those that are not split.

    A search for a parameter that is not in the index has to visit every layer.
    """
    vars(module)["tp_indexed"] = _Note(module, {})


def note_equal(
    layer: Module, dims: Mapping[str, int], group: ProcessGroup, size: int, blocks: int = 1
) -> None:
    """For stock's layers. Each rank has `size` rows: its part of each of `blocks` blocks."""
    partition = Partition.of(Split((size // blocks,) * group.size()), blocks)
    note(layer, {name: Holding(dim, partition, group, False) for name, dim in dims.items()})


def note_gated(layer: Module) -> None:
    """Only its MLP knows that a layer of stock's has gate rows and up rows."""
    held = of_layer(layer)
    if held and not (one := next(iter(held.values()))).unaligned:
        dims = {name: each.dim for name, each in held.items()}
        note_equal(layer, dims, one.group, one.partition.split.largest, blocks=2)


def of_layer(layer: object) -> dict[str, Holding]:
    """By the names of its split parameters."""
    found = getattr(layer, "__dict__", {}).get("tp_holdings")
    return found.holdings if found else {}


def of_weight(layer: object) -> Holding | None:
    """Of its weight, or of the first expert's."""
    return next(iter(of_layer(layer).values()), None)


def owner_of(tensor: Tensor) -> tuple[Module, str] | None:
    """For a parameter or its `.data`, if its layer is one that splits some parameter."""
    found = _look_up(tensor)
    if not found:  # Its layer may be new, as when adapters are added one by one.
        _add_to_index(_new_notes)
        found = _look_up(tensor)
    if not found:  # It may have been replaced, or its data moved.
        _index.clear()
        _add_to_index(_notes)
        found = _look_up(tensor)
    return found if found and _has_holdings(found[0]) else None


def of(tensor: Tensor) -> Holding | None:
    owner = owner_of(tensor)
    return of_layer(owner[0]).get(owner[1]) if owner else None


def needing_care(holding: Holding | None) -> Holding | None:
    """`holding`, unless code for stock's equal shards is right for it."""
    return holding if holding and holding.unaligned and holding.group.size() > 1 else None


def _has_holdings(module: Module) -> bool:
    return vars(module).get("tp_holdings") is not None


def _add_to_index(notes: Iterable[_Note]) -> None:
    roots = [root for each in list(notes) if (root := each.layer()) is not None]
    _new_notes.clear()
    seen: set[Module] = set()
    for _, module in (each for root in roots for each in root.named_modules(seen)):
        for name, parameter in module._parameters.items():
            # Where a plain module shares a parameter with a layer, only the layer knows its rows.
            if parameter is not None and (_has_holdings(module) or not _look_up(parameter)):
                _index.update(dict.fromkeys(_keys(parameter), (ref(module), name)))


def _look_up(tensor: Tensor) -> tuple[Module, str] | None:
    for key in filter(_index.__contains__, _keys(tensor)):
        layer, name = _index[key][0](), _index[key][1]
        parameter = layer._parameters.get(name) if layer is not None else None
        if layer is not None and parameter is not None and key in _keys(parameter):
            return layer, name
    return None


def _keys(tensor: Tensor) -> list[object]:
    """An empty or offloaded tensor has no address, but shares its storage with its `.data`."""
    place = tensor.data_ptr() or (tensor.untyped_storage()._cdata, tensor.storage_offset())
    return [id(tensor), (place, tensor.shape, tensor.stride())]
