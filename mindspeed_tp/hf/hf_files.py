"""Reads and writes a Hugging Face model's folder, one tensor at a time. Nothing is unpickled."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mindspeed_tp.hf import companions, hub

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
DTYPES = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_MAX_MAPPED_BYTES = 2**24
_UNITS = {"": 1, "K": 10**3, "M": 10**6, "G": 10**9, "KI": 2**10, "MI": 2**20, "GI": 2**30}


def locate(source: str | Path, weights: bool = True) -> Path:
    """The folder of a local model, or of one on the hub, which is downloaded."""
    folder = hub.config_file(str(source)).parent
    if hub.is_hub_name(str(source)):
        download = hub.optional_import("huggingface_hub", "hf").snapshot_download
        wanted = [*companions.PATTERNS, *([INDEX, "model*.safetensors"] if weights else [])]
        folder = Path(
            download(str(source), allow_patterns=wanted, ignore_patterns=["*/*.safetensors"])
        )
    return folder


def parse_size(size: int | str) -> int:
    match = re.fullmatch(r"(\d+\.?\d*) *([KMG]I?|)B?", str(size).strip().upper())
    if match is None or float(match[1]) * _UNITS[match[2]] < 1:
        raise ValueError(f"{size!r} is not a size. Write it as 5GB, 500MB or a number of bytes.")
    return int(float(match[1]) * _UNITS[match[2]])


class Weights:
    """The tensors in some safetensors files."""

    def __init__(self, files: list[Path], index: Path | None = None) -> None:
        self.inputs = [*files, index] if index else files
        self._files: dict[str, Path] = {}
        self._open_files: dict[Path, Any] = {}
        self._mapped_bytes = 0
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.dtypes: dict[str, str] = {}
        for file in files:
            with _open(file) as tensors:
                for name in tensors.keys():  # noqa: SIM118
                    if name in self._files:
                        raise ValueError(f"{name} is in both {self._files[name]} and {file}.")
                    header, self._files[name] = tensors.get_slice(name), file
                    self.shapes[name], self.dtypes[name] = (
                        tuple(header.get_shape()),
                        header.get_dtype(),
                    )

    @classmethod
    def in_folder(cls, folder: Path) -> Weights:
        if (folder / WEIGHTS).is_file():
            return cls([folder / WEIGHTS])
        if not (folder / INDEX).is_file():
            raise ValueError(
                f"{folder} has no {WEIGHTS} and no {INDEX}. Pickled weights (.bin) are not read; "
                "save the model with transformers as safetensors first."
            )
        files = hub.read_json(folder / INDEX).get("weight_map")
        if not isinstance(files, dict):
            raise ValueError(f"{folder / INDEX} lacks its weight_map.")
        for name in files.values():
            if not isinstance(name, str) or not re.fullmatch(r"[^/\\:]+\.safetensors", name):
                raise ValueError(f"{folder / INDEX} names {name!r}, which is not in its folder.")
        return cls([folder / name for name in sorted(set(files.values()))], folder / INDEX)

    def read(self, name: str) -> Tensor:
        # What was read stays mapped until its file is closed. But to open a file parses its whole
        # header, so to do that for each tensor would take quadratic time.
        if self._mapped_bytes > _MAX_MAPPED_BYTES:
            self._open_files.clear()
            self._mapped_bytes = 0
        file = self._files[name]
        if file not in self._open_files:
            self._open_files[file] = _open(file)
        tensor = self._open_files[file].get_tensor(name)
        self._mapped_bytes += tensor.nbytes
        return tensor


def _open(file: Path) -> Any:
    safetensors = hub.optional_import("safetensors", "hf")
    if not file.is_file():
        raise ValueError(f"{file} is missing. Download or copy the model again.")
    try:
        return safetensors.safe_open(file, "pt")
    except safetensors.SafetensorError as error:
        raise ValueError(f"{file} is truncated or damaged ({error}). Get it again.") from error


def save_file(tensors: dict[str, Tensor], file: Path) -> None:
    save = hub.optional_import("safetensors.torch", "hf").save_file
    try:
        save(tensors, file, metadata={"format": "pt"})
    except hub.optional_import("safetensors", "hf").SafetensorError as error:
        raise OSError(str(error)) from error
    file.chmod(file.parent.stat().st_mode & 0o666)  # safetensors makes it private


def write_weights(tensors: Iterable[tuple[str, Tensor]], folder: Path, max_shard_size: int) -> None:
    """Holds one shard in memory. A tensor larger than a shard gets one to itself."""
    shards: list[list[str]] = []
    held: dict[str, Tensor] = {}
    held_bytes = total = 0

    def flush() -> None:
        save_file(held, folder / f"{len(shards)}.part")
        shards.append(list(held))
        held.clear()

    for name, tensor in tensors:
        if held and held_bytes + tensor.nbytes > max_shard_size:
            flush()
            held_bytes = 0
        # safetensors refuses views of one storage.
        whole = tensor.is_contiguous() and tensor.nbytes == tensor.untyped_storage().nbytes()
        held[name] = tensor if whole else tensor.clone(memory_format=torch.contiguous_format)
        held_bytes += tensor.nbytes
        total += tensor.nbytes
    flush()

    if len(shards) == 1:
        (folder / "0.part").rename(folder / WEIGHTS)
        return
    files: dict[str, str] = {}
    for number, names in enumerate(shards):
        file = f"model-{number + 1:05d}-of-{len(shards):05d}.safetensors"
        (folder / f"{number}.part").rename(folder / file)
        files |= dict.fromkeys(names, file)
    index = {"metadata": {"total_size": total}, "weight_map": files}
    (folder / INDEX).write_text(json.dumps(index, indent=2))
