"""Reads the distributed optimizer's state by parameter from the format `dp_reshardable`.

That format stores each model-parallel rank's flat buffers, with no names and no offsets. The rest
of the checkpoint has what is needed to rebuild them. Each shard of a weight is a chunk, in a file
that is named after the rank which held it. And Megatron fills a buffer with a rank's shards in
the reverse of the model's order.
"""

from __future__ import annotations

import math
import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import MetadataIndex

from mindspeed_tp.checkpoint.torch_dist import read_chunk, read_object
from mindspeed_tp.errors import UnsupportedError
from mindspeed_tp.layout.alternatives import round_up

#: Megatron starts each parameter in a buffer at a multiple of this.
PARAMETER_ALIGNMENT = 64
#: The name of the master weights among a bucket's tensors.
MASTER = "param"
_KEY = re.compile(r"(?P<chain>.*)optimizer\.distributed\.dp_group_idx_(?P<rank>\d+)\.(?P<rest>.+)")
_BUCKET = re.compile(r"gbuf_idx_(\d+)\.dtype_.*?torch[.:](\w+).*\.bucket_idx_(\d+)\.(\w+)")
_SETTINGS = "optimizer/shard_0_1"


class Weight(NamedTuple):
    """A trained parameter of the one-rank model, as the checkpoint stores it."""

    #: It has several keys if each of its sections is stored as a tensor of its own.
    keys: tuple[str, ...]
    #: Its layer and expert, where the checkpoint stacks those in leading dimensions.
    place: tuple[int, ...]
    #: The type of its buffer, such as "bfloat16".
    dtype: str


class Chunk(NamedTuple):
    key: str
    offsets: tuple[int, ...]
    sizes: tuple[int, ...]


class Bucket(NamedTuple):
    #: The key of each of its tensors, by name: the master weights, and Adam's moments.
    keys: dict[str, str]
    size: int


def without_chain(key: str) -> str:
    """Drops the prefix that numbers an optimizer among several."""
    return re.sub(r"chained_\d+\.", "", key)


class FlatBuffers:
    """The stored optimizers of one model. "Rank" means a model-parallel rank of the saving job.

    Args:
        own_key: Any key under which the loading job would store its own optimizer.
    """

    def __init__(self, folder: Path, metadata: dcp.Metadata, own_key: str) -> None:
        self._folder, self._metadata = folder, metadata
        self._stored: dict[str, Any] = metadata.state_dict_metadata
        prefix = without_chain(own_key).partition("optimizer.distributed.")[0]
        found = filter(None, map(_KEY.fullmatch, self._stored))
        self._keys = [each for each in found if without_chain(each["chain"]) == prefix]
        self._by_place: dict[str, dict[tuple[int, ...], list[Chunk]]] = {}
        self._starts: dict[str, list[int]] = {}

    def __bool__(self) -> bool:
        return any(_BUCKET.fullmatch(each["rest"]) for each in self._keys)

    @cached_property
    def settings(self) -> dict[str, dict[str, Any]]:
        """For each stored optimizer, by its prefix: its parameter groups and its loss scale."""
        settings: dict[str, dict[str, Any]] = defaultdict(dict)
        for key in self._keys:
            name = key["rest"].partition("/")[0]
            if key["rank"] == "0" and name in ("optimizer", "grad_scaler"):
                settings[key["chain"]][name] = read_object(self._folder, self._metadata, key[0])
        return dict(settings)

    @cached_property
    def _expert_chains(self) -> set[str]:
        return {
            chain
            for chain, settings in self.settings.items()
            if any(each.get("is_expert_parallel") for each in settings["optimizer"]["param_groups"])
        }

    def _is_expert(self, weight: Weight) -> bool:
        """Whether the experts' own optimizer had `weight`. That has other ranks than the first."""
        return bool(self._expert_chains) and ".experts." in weight.keys[0]

    def _writer(self, index: MetadataIndex) -> int:
        """Returns the global rank that wrote an item, from a file name such as `__3_0.distcp`."""
        return int(self._metadata.storage_data[index].relative_path.split("_")[2])

    @cached_property
    def _first_writers(self) -> dict[bool, list[int]]:
        """The global rank of each rank's first replica, for the experts' ranks and the others."""
        writers: dict[bool, dict[int, int]] = defaultdict(dict)
        for key in (each for each in self._keys if each["rest"] == _SETTINGS):
            writer = self._writer(MetadataIndex(key[0]))
            writers[key["chain"] in self._expert_chains][int(key["rank"])] = writer
        return {kind: [each[rank] for rank in sorted(each)] for kind, each in writers.items()}

    def _holder(self, chunk: Chunk, is_expert: bool) -> int:
        """Returns the rank that held a chunk. Any of that rank's replicas may have written it."""
        writer = self._writer(MetadataIndex(chunk.key, chunk.offsets))
        firsts = self._first_writers[is_expert]
        # The ranks of one pipeline stage are consecutive, and their replicas follow them.
        width = next((rank for rank, first in enumerate(firsts) if first != rank), None)
        if not width:
            return writer % len(firsts)
        return writer % width + writer // firsts[width] % (len(firsts) // width) * width

    def shards(self, weight: Weight) -> dict[int, list[Chunk]]:
        """Returns the chunks that form each rank's shard. A replicated weight has only one."""
        shards = defaultdict(list)
        for key in weight.keys:
            if key not in self._stored:
                raise UnsupportedError(f"the checkpoint lacks the weight {key}")
            if key not in self._by_place:
                self._by_place[key] = defaultdict(list)
                for each in sorted(self._stored[key].chunks, key=lambda chunk: chunk.offsets):
                    chunk = Chunk(key, tuple(each.offsets), tuple(each.sizes))
                    self._by_place[key][chunk.offsets[: len(weight.place)]].append(chunk)
            for chunk in self._by_place[key][weight.place]:
                shards[self._holder(chunk, self._is_expert(weight))].append(chunk)
        if not shards:
            raise UnsupportedError(f"the checkpoint lacks {weight.keys[0]} at {weight.place}")
        return dict(shards)

    def locate(self, model: Sequence[Weight]) -> dict[tuple[Weight, int], tuple[Bucket, int]]:
        """Returns the bucket and the offset of each weight's shard on each rank, where one fits.

        `model` has all trained weights, in the order of `parameters()`.
        """
        shards = {weight: self.shards(weight) for weight in model}
        tp_size = max((len(shards[each]) for each in model if not self._is_expert(each)), default=1)
        held: dict[tuple[bool, int, str], list[tuple[Weight, int]]] = defaultdict(list)
        for weight in reversed(model):
            is_expert = self._is_expert(weight)
            sizes = {rank: size_of(shard) for rank, shard in shards[weight].items()}
            if len(sizes) == 1 and not is_expert:  # It is replicated, and TP rank 0 has saved it.
                ((first, size),) = sizes.items()
                sizes = dict.fromkeys(range(first, first + tp_size), size)
            for rank, size in sizes.items():
                held[is_expert, rank, weight.dtype].append((weight, size))
        buckets = self._buckets()
        return {
            (weight, owner[1]): (bucket, start)
            for owner, weights in held.items()
            for weight, bucket, start in _fill(buckets[owner], weights)
        }

    def _buckets(self) -> dict[tuple[bool, int, str], list[Bucket]]:
        """Returns the buckets of each kind of optimizer, rank and type: last model chunk first."""
        keys: dict[tuple, dict[str, str]] = defaultdict(dict)
        for key in self._keys:
            if found := _BUCKET.fullmatch(key["rest"]):
                buffer, dtype, bucket, name = found.groups()
                keys[key["chain"], int(buffer), -int(bucket), int(key["rank"]), dtype][name] = key[
                    0
                ]
        buckets = defaultdict(list)
        for (chain, _, _, rank, dtype), names in sorted(keys.items(), reverse=True):
            bucket = Bucket(names, self._stored[names[MASTER]].size[0])
            buckets[chain in self._expert_chains, rank, dtype].append(bucket)
        return buckets

    def read(
        self, weight: Weight, shard: list[Chunk], bucket: Bucket, start: int
    ) -> dict[str, Sequence[Tensor]]:
        """Returns each of the bucket's tensors for one shard, as a piece for each chunk."""
        first = shard[0]
        # Sections with keys of their own lie end to end in the weight's first dimension.
        dims = range(len(weight.place), len(first.sizes))
        differing = (dim for dim in dims if shard[-1].offsets[dim] != first.offsets[dim])
        dim = next(differing, dims[0]) if len(weight.keys) == 1 else dims[0]
        shape, lengths = list(first.sizes), [each.sizes[dim] for each in shard]
        shape[dim] = sum(lengths)
        span = range(start, start + math.prod(shape))
        return {
            name: self._read_flat(key, span).view(shape).split(lengths, dim)
            for name, key in bucket.keys.items()
        }

    def read_weight(self, chunk: Chunk) -> Tensor:
        return read_chunk(self._folder, self._metadata, chunk.key, chunk.offsets).view(chunk.sizes)

    def _read_flat(self, key: str, span: range) -> Tensor:
        if key not in self._starts:
            chunks = self._stored[key].chunks
            self._starts[key] = sorted(each.offsets[0] for each in chunks if each.sizes[0])
        starts = self._starts[key]
        needed = starts[bisect_right(starts, span[0]) - 1 : bisect_right(starts, span[-1])]
        pieces = [read_chunk(self._folder, self._metadata, key, (each,)) for each in needed]
        return torch.cat(pieces)[span.start - needed[0] : span.stop - needed[0]]


def size_of(shard: list[Chunk]) -> int:
    return sum(math.prod(chunk.sizes) for chunk in shard)


def _fill(
    buckets: list[Bucket], weights: list[tuple[Weight, int]]
) -> Iterator[tuple[Weight, Bucket, int]]:
    """Lays weights of the given sizes into the buckets, as Megatron does. Yields their offsets."""
    placed = 0
    for bucket in buckets:
        starts, end = list[int](), 0
        for _, size in weights[placed:]:
            if (start := round_up(end, PARAMETER_ALIGNMENT)) >= bucket.size:
                break
            starts.append(start)
            end = start + size
        # A bucket that they do not fill has a later pipeline stage's copy of a tied weight.
        if bucket.size in (end, round_up(end, PARAMETER_ALIGNMENT)):
            for start in starts:
                yield weights[placed][0], bucket, start
                placed += 1
