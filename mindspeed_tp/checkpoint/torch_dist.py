"""Reads Megatron's `torch_dist` format in one process, one tensor at a time."""

from __future__ import annotations

import io
import math
import re
import zipfile
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Size, Tensor
from torch.distributed.checkpoint.metadata import MetadataIndex
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from mindspeed_tp.hf.entry import Entry
from mindspeed_tp.hf.tensors import stacked_axes

TRACKER = "latest_checkpointed_iteration.txt"
# The modules of GPTModel. An export must convert or refuse each of their tensors.
_MODEL = ("embedding.", "decoder.", "output_layer.", "mtp.")
_TRAINING_STATE = re.compile(r"(^|\.)optimizer\.|^(rng_state|rerun_state_machine)|_extra_state")


def iteration_folder(checkpoint: Path) -> Path:
    """Returns the latest iteration in a folder that `--load` takes, or the iteration given."""
    if not checkpoint.is_dir():
        raise ValueError(f"There is no folder {checkpoint}.")
    if (checkpoint / TRACKER).is_file():
        latest = (checkpoint / TRACKER).read_text().strip()
        checkpoint /= f"iter_{int(latest):07d}" if latest.isdecimal() else latest
    if not (checkpoint / ".metadata").is_file():
        raise ValueError(
            f"{checkpoint} is not a finished torch_dist checkpoint: it has no .metadata. Convert "
            "other formats with Megatron's --ckpt-convert-format torch_dist."
        )
    return checkpoint


def read_metadata(folder: Path) -> dcp.Metadata:
    """Reads `.metadata`, and checks that no file is missing or truncated."""
    try:
        metadata = dcp.FileSystemReader(folder).read_metadata()
    except Exception as error:  # Unpickling a damaged file can raise anything.
        raise ValueError(f"{folder / '.metadata'} cannot be read: {error!r}.") from error
    ends: dict[str, int] = defaultdict(int)
    for place in metadata.storage_data.values():
        ends[place.relative_path] = max(ends[place.relative_path], place.offset + place.length)
    for name, end in ends.items():
        size = (folder / name).stat().st_size if (folder / name).is_file() else None
        if size is None or size < end:
            state = "missing" if size is None else f"truncated, at {size} of {end} bytes"
            raise ValueError(
                f"{folder / name} is {state}. Copy it again, or use an earlier checkpoint."
            )
    return metadata


def read_object(folder: Path, metadata: dcp.Metadata, key: str) -> Any:
    """Reads what Megatron stored as a `ShardedObject`."""
    saved = _read_item(folder, metadata, MetadataIndex(key))
    return torch.load(saved, "cpu", weights_only=False)[0]


def read_chunk(folder: Path, metadata: dcp.Metadata, key: str, offsets: Sequence[int]) -> Tensor:
    """Reads the shard of a tensor that was stored as beginning at `offsets`."""
    saved = _read_item(folder, metadata, MetadataIndex(key, offsets))
    return torch.load(saved, "cpu", weights_only=True)


def _read_item(folder: Path, metadata: dcp.Metadata, index: MetadataIndex) -> io.BytesIO:
    place = metadata.storage_data[index]
    return _read_verified(folder / place.relative_path, place.offset, place.length)


def _read_verified(path: Path, offset: int = 0, length: int = -1) -> io.BytesIO:
    """Reads what one `torch.save` wrote: a zip archive, whose CRCs `torch.load` does not check."""
    with path.open("rb") as file:
        file.seek(offset)
        saved = io.BytesIO(file.read(length))
    try:
        with zipfile.ZipFile(saved) as archive:
            # After `torch.serialization.set_crc32_options(False)`, torch writes 0 for all of them.
            has_checksums = any(member.CRC for member in archive.infolist())
            if has_checksums and (member := archive.testzip()):
                raise zipfile.BadZipFile(f"{member} does not match its checksum")
    except Exception as error:  # A damaged archive can raise anything.
        raise ValueError(
            f"{path} is damaged after byte {offset}: {error}. Copy it again, or use an earlier "
            "checkpoint."
        ) from error
    saved.seek(0)
    return saved


class Reader:
    """Reads the model's tensors from the folder of one iteration."""

    def __init__(self, folder: Path) -> None:
        metadata = read_metadata(folder)
        self._folder, self._metadata = folder, metadata
        self._storage = dcp.FileSystemReader(folder)
        self._storage.set_up_storage_reader(metadata, True)
        self._verified: set[MetadataIndex] = set()
        tensors = {
            key: stored
            for key, stored in metadata.state_dict_metadata.items()
            if isinstance(stored, dcp.TensorStorageMetadata) and not _TRAINING_STATE.search(key)
        }
        self._tensors = {key: stored for key, stored in tensors.items() if key.startswith(_MODEL)}
        #: What a script saved beside the model, such as a value head.
        self.other_tensors = sorted(tensors.keys() - self._tensors.keys())
        shards = {place.relative_path for place in metadata.storage_data.values()}
        #: Every file that is read, if it exists.
        self.inputs = [folder / name for name in (".metadata", "common.pt", *shards)]
        self.shapes = {key: tuple(stored.size) for key, stored in self._tensors.items()}
        self.dtypes = {key: stored.properties.dtype for key, stored in self._tensors.items()}
        # Index the chunks, or torch would search all of them for each expert.
        self._chunks_by_place = defaultdict(list)
        for key, stored in self._tensors.items():
            for chunk in stored.chunks:
                runs = [range(a, a + n) for a, n in zip(chunk.offsets, chunk.sizes, strict=True)]
                for place in product(*runs[: stacked_axes(key)]):
                    self._chunks_by_place[key, place].append(chunk)

    def training_arguments(self) -> Any:
        """Returns the `args` of the `megatron.training` run that saved it, or None."""
        try:
            return self._common_state().get("args")
        except Exception as error:  # Unpickling can raise anything.
            raise ValueError(
                f"The flags that {self._folder} was trained with cannot be read: {error!r}. "
                "Export with the Megatron that saved it, or copy the checkpoint again."
            ) from error

    def _common_state(self) -> dict[str, Any]:
        if (self._folder / "common.pt").is_file():
            return torch.load(_read_verified(self._folder / "common.pt"), "cpu", weights_only=False)
        for key in self._metadata.state_dict_metadata:  # Newer Megatron keeps it among the shards.
            if key.startswith("common_state/"):
                return read_object(self._folder, self._metadata, key)
        return {}

    def read(self, entry: Entry) -> Tensor:
        chunk = chunk_of(entry)
        stored = replace(
            self._tensors[entry.key], chunks=self._chunks_by_place[entry.key, entry.place]
        )
        items = create_read_items_for_chunk_list(entry.key, stored, [chunk])
        if sum(math.prod(item.lengths) for item in items) != math.prod(entry.shape):
            raise ValueError(f"The checkpoint's shards do not cover {entry.key} exactly once.")
        try:
            for index in {item.storage_index for item in items} - self._verified:
                _read_item(self._folder, self._metadata, index)
                self._verified.add(index)  # A shard may hold many layers or experts.
            tensor = torch.empty(chunk.sizes, dtype=self.dtypes[entry.key])
            self._storage.read_data(dcp.LoadPlan(items), _LoadInto(tensor)).wait()
        except Exception as error:
            raise ValueError(f"{entry.key} cannot be read from the checkpoint: {error}") from error
        return tensor.view(entry.shape)


def chunk_of(entry: Entry) -> dcp.ChunkStorageMetadata:
    """Returns the entry's offsets and sizes within its stacked tensor."""
    offsets = Size(entry.place + (0,) * len(entry.shape))
    return dcp.ChunkStorageMetadata(offsets, Size((1,) * len(entry.place) + entry.shape))


class _LoadInto(dcp.DefaultLoadPlanner):
    def __init__(self, tensor: Tensor) -> None:
        super().__init__()
        self._tensor = tensor

    def lookup_tensor(self, index: MetadataIndex) -> Tensor:
        return self._tensor
