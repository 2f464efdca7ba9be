"""Reads and writes safetensors files in pieces as small as one row of a tensor."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mindspeed_tp.hf import hub

DTYPES = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
# A safetensors file is the length of its header, that header in JSON, and the tensors' bytes.
_LENGTH_BYTES = 8


class Header(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    nbytes: int

    @classmethod
    def of(cls, dtype: torch.dtype, shape: tuple[int, ...]) -> Header:
        names = [name for name, each in DTYPES.items() if each == dtype]
        if not names:
            raise ValueError(f"Weights of type {dtype} are not converted. Cast them to bf16 first.")
        return cls(names[0], tuple(shape), math.prod(shape) * dtype.itemsize)


class Stored(NamedTuple):
    """A tensor in a file. It is read directly, since safetensors would keep the file mapped."""

    header: Header
    file: Path
    offset: int

    def read(self, row: int | None = None) -> Tensor:
        """Reads the tensor, or `tensor[row]`. A dtype outside `DTYPES` comes back as bytes."""
        dtype, shape, nbytes = self.header
        if row is not None:
            shape, nbytes = shape[1:], nbytes // shape[0]
        offset = self.offset + (row or 0) * nbytes
        data = torch.from_numpy(np.fromfile(self.file, np.uint8, nbytes, offset=offset))
        return data.view(DTYPES[dtype]).view(shape) if dtype in DTYPES else data


def tensors_in(files: Iterable[Path]) -> dict[str, Stored]:
    tensors: dict[str, Stored] = {}
    for file in files:
        _require_intact(file)
        with file.open("rb") as stream:
            length = int.from_bytes(stream.read(_LENGTH_BYTES), "little")
            table = json.loads(stream.read(length))
        table.pop("__metadata__", None)
        for name, entry in table.items():
            if name in tensors:
                raise ValueError(f"{name} is in both {tensors[name].file} and {file}.")
            start, stop = entry["data_offsets"]
            header = Header(entry["dtype"], tuple(entry["shape"]), stop - start)
            tensors[name] = Stored(header, file, _LENGTH_BYTES + length + start)
    return tensors


def _require_intact(file: Path) -> None:
    safetensors = hub.optional_import("safetensors", "hf")
    if not file.is_file():
        raise ValueError(f"{file} is missing. Download or copy the model again.")
    try:
        safetensors.safe_open(file, "np")
    except safetensors.SafetensorError as error:
        raise ValueError(f"{file} is truncated or damaged ({error}). Copy it again.") from error


class Writer:
    """Writes tensors one at a time, in any order. safetensors needs a whole file in memory."""

    def __init__(self, files: dict[Path, dict[str, Header]]) -> None:
        self._places: dict[str, tuple[Path, int]] = {}
        for file, headers in files.items():
            self._begin(file, headers)

    def _begin(self, file: Path, headers: dict[str, Header]) -> None:
        def element_size(name: str) -> int:
            return headers[name].nbytes // max(math.prod(headers[name].shape), 1)

        table, starts, end = {}, {}, 0
        for name in sorted(headers, key=element_size, reverse=True):  # Keeps each tensor aligned.
            dtype, shape, nbytes = headers[name]
            table[name] = {"dtype": dtype, "shape": shape, "data_offsets": (end, end + nbytes)}
            starts[name], end = end, end + nbytes
        text = json.dumps({"__metadata__": {"format": "pt"}, **table}).encode()
        text += b" " * (-len(text) % 8)
        first = file.write_bytes(len(text).to_bytes(_LENGTH_BYTES, "little") + text)
        self._places |= {name: (file, first + start) for name, start in starts.items()}

    def write(self, name: str, tensor: Tensor, row: int | None = None) -> None:
        file, offset = self._places[name]
        with file.open("r+b") as stream:
            stream.seek(offset + (row or 0) * tensor.nbytes)
            stream.write(tensor.contiguous().flatten().view(torch.uint8).numpy().data)
