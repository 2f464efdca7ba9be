"""Loads the distributed optimizer's per-rank format, `dp_reshardable`, into another layout.

`mindspeed_tp/checkpoint/flat_buffers.py` finds each parameter's state in the stored buffers. Here
the ranks tell it the model's order, verify what it finds, and take their own parts of that.
"""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from megatron.core.dist_checkpointing.dict_utils import dict_list_map_outplace, nested_values
from megatron.core.dist_checkpointing.mapping import (
    LocalNonpersistentObject,
    ShardedTensor,
    ShardedTensorFactory,
)
from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer
from torch import Tensor
from torch.distributed.checkpoint import Metadata
from torch.nn import Parameter

from mindspeed_tp.errors import UnsupportedError
from mindspeed_tp.layers.checkpoints import Entry
from mindspeed_tp.layout.queries import overlap
from mindspeed_tp_patches.engine import temporary
from mindspeed_tp_patches.formats import chains, optimizers

if TYPE_CHECKING:
    from mindspeed_tp.checkpoint.flat_buffers import Chunk, Weight

FORMAT = "dp_reshardable"
#: In an optimizer's sharded state dict, the key of a `_Request`; after the load, of its new state.
REQUEST_KEY, STATE_KEY = "mindspeed_tp_request", "mindspeed_tp_resharded"
#: How far a shard of FP8 weights, or of 16-bit master weights, may be off, relative to its norm.
_LOW_PRECISION = 2**-4


@dataclass
class _Request:
    optimizer: DistributedOptimizer
    #: The model's sharded state dict.
    model: dict


def request(optimizer: DistributedOptimizer, entries: dict[str, Any], model: dict) -> None:
    """Lets the load find the optimizer, in case the checkpoint has another layout."""
    if entries["param_state_sharding_type"] == FORMAT:
        entries[REQUEST_KEY] = LocalNonpersistentObject(_Request(optimizer, model))


def allowed_in(module: str) -> AbstractContextManager:
    """Lifts a trainer's refusal to load `FORMAT` at another TP or PP size.

    The list of formats changes only for that module, since Megatron's optimizers go by it too.
    """
    formats = {*DistributedOptimizer.checkpoint_fully_reshardable_formats, FORMAT}
    with_format = SimpleNamespace(checkpoint_fully_reshardable_formats=formats)
    return temporary.attributes(sys.modules[module], DistributedOptimizer=with_format)


def _with_requests(entries: object) -> Iterator[dict[str, Any]]:
    if isinstance(entries, dict) and REQUEST_KEY in entries:
        yield entries
    elif isinstance(entries, (dict, list)):
        for part in entries.values() if isinstance(entries, dict) else entries:
            yield from _with_requests(part)


class Resharding:
    """This rank's distributed optimizers of one model, and the checkpoint that they load."""

    def __init__(self, templates: list[dict[str, Any]], folder: Path, metadata: Metadata) -> None:
        from mindspeed_tp.checkpoint.flat_buffers import FlatBuffers

        requests = [each.pop(REQUEST_KEY).unwrap() for each in templates]
        self.templates, self.optimizers = templates, [each.optimizer for each in requests]
        self.stored = FlatBuffers(folder, metadata, templates[0]["optimizer"].key)
        self.entries: dict[int, Entry] = {
            getattr(each.data, "_checkpoint_parameter_id", id(each.data)): each
            for each in nested_values(requests[0].model)
            if isinstance(each, (ShardedTensor, ShardedTensorFactory))
        }
        #: Each trained parameter's optimizer, and the type of its buffer.
        self.owners = {
            parameter: (optimizer, str(buffer.param_dtype).removeprefix("torch."))
            for optimizer in self.optimizers
            for buffer in optimizer.buffers
            for parameter in buffer.params
        }

    @classmethod
    def all_in(cls, entries: dict, folder: Path, metadata: Metadata) -> list[Resharding]:
        """Returns one for each model whose optimizer a sharded state dict asks for in `FORMAT`."""
        by_model: dict[int, list[dict[str, Any]]] = {}
        for template in _with_requests(entries):
            by_model.setdefault(id(template[REQUEST_KEY].unwrap().model), []).append(template)
        return [cls(templates, folder, metadata) for templates in by_model.values()]

    def _pieces(self, parameter: Parameter, data: Tensor | None = None) -> Any:
        """Describes `data` as if it were the parameter: as a `ShardedTensor`, or as several."""
        data = torch.empty(parameter.shape, device="meta") if data is None else data
        if (entry := self.entries.get(id(parameter))) is None:
            raise UnsupportedError("the optimizer has a parameter that the model does not save")
        if isinstance(entry, ShardedTensorFactory):
            return replace(entry, data=data).build()
        return replace(entry, data=data, dtype=data.dtype)

    def _weight(self, parameter: Parameter) -> Weight | None:
        """Returns where the checkpoint has a parameter, or None if this rank's shard is empty."""
        from mindspeed_tp.checkpoint.flat_buffers import Weight

        pieces = _tensors(self._pieces(parameter))
        if not pieces:
            return None
        stacked = len(pieces[0].global_shape) - parameter.dim()
        keys = tuple(dict.fromkeys(each.key for each in pieces))
        return Weight(keys, tuple(pieces[0].global_offset[:stacked]), self.owners[parameter][1])

    def has_other_shards(self) -> bool:
        """Whether some parameter had another size, even though the buffers may be as long."""
        from mindspeed_tp.checkpoint.flat_buffers import size_of

        try:
            return any(
                parameter.numel() not in map(size_of, self.stored.shards(weight).values())
                for parameter in (self.owners if self.stored else ())
                if (weight := self._weight(parameter))
            )
        except UnsupportedError:  # Nothing is known of the shards, so Megatron's own checks decide.
            return False

    def load(self, is_local_order: bool, group: dist.ProcessGroup | None) -> None:
        """Reads this rank's state, and puts it in the templates' place. All ranks must call it."""
        gathered: list[Any] = [None] * dist.get_world_size(group)
        dist.all_gather_object(gathered, self._positions(is_local_order), group)
        model = _in_order(chain(*gathered))
        self._places = self.stored.locate(list(dict.fromkeys(model.values())))
        settings = list(self.stored.settings.values())
        for optimizer, template in zip(self.optimizers, self.templates, strict=True):
            state = chains.settings_for_any_part(settings) | {
                "param_state": self._buckets_of(optimizer, model),
                "param_state_sharding_type": FORMAT,
                optimizers.SAVED_ORDER_KEY: optimizers.BY_NAME,
            }
            template.clear()
            template[STATE_KEY] = LocalNonpersistentObject(state)

    def _positions(self, is_local_order: bool) -> list[tuple[tuple[int, ...], tuple, Weight]]:
        """Returns this rank's weights, each with its position in the whole model and its name."""
        positions: list[tuple[tuple[int, ...], tuple, Weight]] = []
        chunks = list(dict.fromkeys(chain(*(each.model_chunks for each in self.optimizers))))
        for number, chunk in enumerate(chunks):
            names = {parameter: name for name, parameter in chunk.named_parameters()}
            parts: dict[str, int] = {}
            for parameter in optimizers.as_stored(chunk, is_local_order):
                part = parts.setdefault(_part(names[parameter], is_local_order), len(parts))
                if id(parameter) not in self.entries or parameter not in self.owners:
                    continue
                is_first_replica = self.owners[parameter][0].data_parallel_group.rank() == 0
                if is_first_replica and (weight := self._weight(parameter)):
                    position = number, chunk.pp_group.rank(), part
                    positions.append((position, self._name(parameter, weight), weight))
        return positions

    def _name(self, parameter: Parameter, weight: Weight) -> tuple[str, tuple[int, ...]]:
        """Names a weight alike on all ranks, although a rank may lack some of its sections."""
        return self.entries[id(parameter)].key, weight.place

    def _buckets_of(self, optimizer: DistributedOptimizer, model: dict[tuple, Weight]) -> dict:
        """Returns what Megatron loads: `state[buffer][type][bucket]` lists the own parameters."""
        return {
            number: {
                dtype: [
                    [
                        self._own_slice(parameter, ranges["param"], model)
                        for parameter, ranges in bucket["param_map"].items()
                    ]
                    for bucket in buckets
                ]
                for dtype, buckets in buffer.items()
            }
            for number, buffer in enumerate(optimizer.gbuf_ranges)
        }

    def _own_slice(self, parameter: Parameter, own: Any, model: dict[tuple, Weight]) -> dict:
        """Returns the range `own` of the parameter's flat master weights and moments."""
        from mindspeed_tp.checkpoint.flat_buffers import MASTER

        described = self._pieces(parameter)
        weight = model[self._name(parameter, self._weight(parameter))]  # type: ignore[arg-type]
        state: dict[str, Any] = {}
        for rank, shard in self.stored.shards(weight).items():
            if not any(_common(piece, chunk) for piece in _tensors(described) for chunk in shard):
                continue
            if (weight, rank) not in self._places:
                raise UnsupportedError(f"its buffers have no room for {weight.keys[0]}")
            tensors = self.stored.read(weight, shard, *self._places[weight, rank])
            self._verify(parameter, shard, tensors[MASTER])
            for name, stored_pieces in tensors.items():
                if name not in state:
                    zeros = stored_pieces[0].new_zeros(parameter.shape)
                    state[name] = self._pieces(parameter, zeros)
                for piece in _tensors(state[name]):
                    for chunk, values in zip(shard, stored_pieces, strict=True):
                        _copy_common(piece, chunk, values)
        if not state:
            raise UnsupportedError(f"it has none of this rank's rows of {weight.keys[0]}")
        entry = self.entries[id(parameter)]
        flat = {name: _joined(entry, pieces).flatten() for name, pieces in state.items()}
        return {name: each[own.start : own.end].clone() for name, each in flat.items()} | {
            "padding": False
        }

    def _verify(self, parameter: Parameter, shard: list[Chunk], masters: Any) -> None:
        optimizer, dtype = self.owners[parameter]
        is_exact = dtype != "uint8" and optimizer.config.main_params_dtype == torch.float32
        for chunk, master in zip(shard, masters, strict=True):
            if not master.is_floating_point():
                raise UnsupportedError(
                    "its master weights are only the low bits of the weights, as "
                    "--use-precision-aware-optimizer stores them, and so cannot be verified"
                )
            weight = self.stored.read_weight(chunk)
            if is_exact:
                fits = torch.equal(master.to(weight.dtype), weight)
            else:
                fits = (master.float() - weight).norm() <= _LOW_PRECISION * weight.float().norm()
            if not fits:
                raise UnsupportedError(
                    f"the master weights in the place of {chunk.key} at {chunk.offsets} do not "
                    "round to that weight"
                )


def _part(name: str, is_local_order: bool) -> str:
    """Returns what a parameter's name has in common with those of the same run of experts.

    Sequential experts follow each other whole, and grouped ones once for each linear.
    """
    if ".experts." not in name:
        return name
    if is_local_order or ".local_experts." in name:
        return name.partition(".experts.")[0]
    return re.sub(r"(weight|bias)\d+$", "", name)


def _in_order(found: Any) -> dict[tuple, Weight]:
    """Merges all ranks' `_positions`. The sort is stable, so experts stay in their ranks' order."""
    model: dict[tuple, Weight] = {}
    for _, name, weight in sorted(found, key=lambda each: each[0]):
        model[name] = max(model.get(name, weight), weight, key=lambda each: len(each.keys))
    return model


def _tensors(pieces: Any) -> list[ShardedTensor]:
    return [each for each in nested_values([pieces]) if isinstance(each, ShardedTensor)]


def _joined(entry: Entry, pieces: Any) -> Tensor:
    if isinstance(entry, ShardedTensor):
        return pieces.data
    return entry.merge_fn(dict_list_map_outplace(lambda piece: piece.data, pieces))


def _shape(piece: ShardedTensor) -> tuple[int, ...]:
    return (1,) * piece.prepend_axis_num + tuple(piece.local_shape)


def _common(piece: ShardedTensor, chunk: Chunk) -> list[range] | None:
    """Returns the range in each dimension that a piece and a stored chunk share, if they do."""
    if piece.key != chunk.key:
        return None
    sides = zip(piece.global_offset, _shape(piece), chunk.offsets, chunk.sizes, strict=True)
    ranges = [overlap(range(a, a + m), range(b, b + n)) for a, m, b, n in sides]
    return ranges if all(ranges) else None


def _copy_common(piece: ShardedTensor, chunk: Chunk, values: Tensor) -> None:
    if ranges := _common(piece, chunk):
        target = piece.data[(None,) * piece.prepend_axis_num]
        for dim, each in enumerate(ranges):
            target = target.narrow(dim, each.start - piece.global_offset[dim], len(each))
            values = values.narrow(dim, each.start - chunk.offsets[dim], len(each))
        target.copy_(values)
