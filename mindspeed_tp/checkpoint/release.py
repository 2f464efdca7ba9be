"""Writes weights in Megatron's `torch_dist` format in one process, a few tensors at a time."""

from __future__ import annotations

import io
import json
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Size, Tensor
from torch.distributed.checkpoint.default_planner import create_default_global_save_plan
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItemType
from torch.futures import Future

from mindspeed_tp.checkpoint.torch_dist import TRACKER, chunk_of
from mindspeed_tp.hf.entry import Entry, as_stored


def write(
    root: Path,
    entries: list[Entry],
    dtypes: dict[str, torch.dtype],
    read: Callable[[Entry], Tensor],
) -> None:
    """Writes the weights so that `--load root` starts training from them, at iteration 0."""
    folder, planner = root / "release", _OneAtATime(entries, dtypes, read)
    writer = _InSmallFiles(folder, sync_files=False, per_thread_copy_ahead=0)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is")
            dcp.save({}, storage_writer=writer, planner=planner, no_dist=True)
    except dcp.CheckpointException as failure:
        error, _ = failure.failures[0]
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        raise (OSError(cause) if isinstance(cause, RuntimeError) else cause) from failure
    torch.save({"checkpoint_version": 3.0, "iteration": 0}, folder / "common.pt")
    backend = {"sharded_backend": "torch_dist", "sharded_backend_version": 1}
    (folder / "metadata.json").write_text(json.dumps(backend))
    (root / TRACKER).write_text("release")


def _extra_states(entry: Entry) -> Iterator[str]:
    """Yields the keys of the empty `_extra_state`s that stock's loader needs for TE's modules."""
    if not (entry.key.startswith(("decoder.", "mtp.")) and entry.key.endswith(".weight")):
        return
    module = entry.key.removesuffix(".weight")
    if module == "decoder.final_norm":  # Unlike a GPT, a hybrid also stores its output layer's.
        yield "output_layer._extra_state/shard_0_1"
    place, stack = (".".join(map(str, each)) for each in (entry.place or (0,), entry.stack or (1,)))
    for each in dict.fromkeys([module, module.replace(".linear_proj", ".core_attention")]):
        yield f"{each}._extra_state/shard_{place}_{stack}"


class _OneAtATime(dcp.DefaultSavePlanner):
    """Plans from shapes alone, and asks for each tensor only when it is written."""

    def __init__(
        self, entries: list[Entry], dtypes: dict[str, torch.dtype], read: Callable[[Entry], Tensor]
    ) -> None:
        super().__init__()
        parts = as_stored(entries)
        self._entries = {MetadataIndex(each.key, chunk_of(each).offsets): each for each in parts}
        self._empty_keys = [key for entry in entries for key in _extra_states(entry)]
        self._dtypes, self._read = dtypes, read
        self._empty_state = io.BytesIO()
        torch.save([None], self._empty_state)

    def create_local_plan(self) -> dcp.SavePlan:
        items = []
        for index, entry in self._entries.items():
            properties = TensorProperties(self._dtypes[entry.key])
            data = TensorWriteData(chunk_of(entry), properties, Size(entry.stack + entry.shape))
            items.append(dcp.WriteItem(index, WriteItemType.SHARD, tensor_data=data))
        empty = map(MetadataIndex, self._empty_keys)
        items += [dcp.WriteItem(index, WriteItemType.BYTE_IO) for index in empty]
        return dcp.SavePlan(items, planner_data={})

    def create_global_plan(self, all_plans: list[dcp.SavePlan]) -> tuple[Any, dcp.Metadata]:
        """Skips torch's search for overlapping chunks, which is quadratic in the experts."""
        plans, metadata = create_default_global_save_plan(all_plans)
        return plans, replace(metadata, planner_data={})

    def resolve_data(self, write_item: dcp.WriteItem) -> Tensor | io.BytesIO:
        if entry := self._entries.get(write_item.index):
            return self._read(entry).contiguous().view(chunk_of(entry).sizes)
        return self._empty_state


class _InSmallFiles(dcp.FileSystemWriter):
    """Limits each file to the size of the largest tensor, since torch holds a file in memory."""

    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> Future[Any]:
        sizes = [_bytes_of(item) for item in plan.items]
        files: list[list[dcp.WriteItem]] = [[]]
        largest, filled = max(sizes), 0
        for item, size in zip(plan.items, sizes, strict=True):
            if filled + size > largest:
                files.append([])
                filled = 0
            files[-1].append(item)
            filled += size
        results = []
        for number, items in enumerate(files):
            name = replace(plan.storage_data, prefix=f"__{number}_")
            part = replace(plan, items=items, storage_data=name)
            results += super().write_data(part, planner).wait()
        done: Future[Any] = Future()
        done.set_result(results)
        return done


def _bytes_of(item: dcp.WriteItem) -> int:
    data = item.tensor_data
    return data.chunk.sizes.numel() * data.properties.dtype.itemsize if data else 0
