"""A Hugging Face model as the source of Megatron's tensors, and as the pattern for an export."""

from __future__ import annotations

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import reduce
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from mindspeed_tp.hf import companions, hf_files, hub
from mindspeed_tp.hf.architecture import WORDS
from mindspeed_tp.hf.hf_files import Weights
from mindspeed_tp.hf.mapping import LM_HEAD, Entry, Mapping

NAMING, _BUFFERS = "mindspeed_tp_naming.json", "buffers.safetensors"
_NAMING_FORMAT = 1
# Constants that older files store beside the weights.
_BUFFER = re.compile(r".*\.(attn\.(masked_)?bias|rotary_emb\.inv_freq)")


class Source:
    """A model's weights, checked against its config before any is read."""

    def __init__(self, source: str | Path) -> None:
        config_file = hub.config_file(str(source))
        self._config = hub.read_json(config_file)
        self.mapping = Mapping.of(self._config)
        self.folder = hf_files.locate(source)
        self._weights = weights = Weights.in_folder(self.folder)
        #: Every file that is read.
        self.inputs = [config_file, *weights.inputs, *companions.find(self.folder)]
        self._with_base = any(name.startswith(self.mapping.family.base) for name in weights.shapes)
        self.entries = self.mapping.entries(self._with_base)
        self._buffers = [name for name in weights.shapes if _BUFFER.fullmatch(name)]
        self._tied_copy = self.mapping.architecture.tied and LM_HEAD in weights.shapes
        self._check()

    def _check(self) -> None:
        expected = {name: shape for e in self.entries for name, shape in e.hf_shapes().items()}
        found, words = self._weights.shapes, next(e for e in self.entries if e.key == WORDS)
        if self._tied_copy:
            expected[LM_HEAD] = words.shape
        problems = [
            f"{name} is {found.get(name, 'absent')}, not {expected.get(name, 'absent')}"
            for name in sorted(expected.keys() | found.keys() - set(self._buffers))
            if found.get(name) != expected.get(name)
        ]
        if problems:
            raise ValueError(
                f"{self.folder} does not fit its config.json: {'; '.join(problems[:4])}."
            )
        for name in expected:
            if self._weights.dtypes[name] not in hf_files.DTYPES:
                raise ValueError(
                    f"{name} is {self._weights.dtypes[name]}; dequantise the model first."
                )
        if self._tied_copy and not torch.equal(self._weights.read(LM_HEAD), self.read(words)):
            raise ValueError(
                f"{LM_HEAD} differs from the embedding: set tie_word_embeddings to false."
            )

    def dtypes(self) -> dict[Entry, torch.dtype]:
        """The layers under one key share a dtype, which holds each of them exactly."""
        by_key: dict[str, set[torch.dtype]] = defaultdict(set)
        for entry in self.entries:
            by_key[entry.key] |= {hf_files.DTYPES[self._weights.dtypes[n]] for n in entry.names}
        return {entry: reduce(torch.promote_types, by_key[entry.key]) for entry in self.entries}

    def read(self, entry: Entry) -> Tensor:
        return entry.join(self._weights.read)

    def write_pattern(self, folder: Path) -> None:
        """All that an export needs to give this model back, but for its weights."""
        folder.mkdir()
        companions.copy(self.folder, folder)
        _write_config(self._config, folder)
        naming = {"format": _NAMING_FORMAT, "base": self._with_base, "tied_copy": self._tied_copy}
        (folder / NAMING).write_text(json.dumps(naming))
        if self._buffers:
            buffers = {name: self._weights.read(name) for name in self._buffers}
            hf_files.save_file(buffers, folder / _BUFFERS)


class Pattern:
    """The config, tokenizer and tensor names that an export takes."""

    def __init__(self, like: str | Path) -> None:
        config_file = hub.config_file(str(like))
        self._config = hub.read_json(config_file)
        self.mapping = Mapping.of(self._config)
        self.folder = hf_files.locate(like, weights=False)
        #: Every file that is read, if it exists.
        self.inputs = [config_file, self.folder / NAMING, self.folder / _BUFFERS]
        self.inputs += companions.find(self.folder)
        self._naming = {"format": _NAMING_FORMAT, "base": True, "tied_copy": False}
        if (self.folder / NAMING).is_file():
            self._naming |= hub.read_json(self.folder / NAMING)
        if self._naming.get("format") != _NAMING_FORMAT:
            raise ValueError(f"{self.folder / NAMING} needs a newer mindspeed-tp.")

    def write(
        self, read: Callable[[Entry], Tensor], dtype: torch.dtype, folder: Path, max_shard_size: int
    ) -> None:
        """`read` gives Megatron's whole tensor, without the vocabulary's padding."""
        hf_files.write_weights(self._tensors(read), folder, max_shard_size)
        companions.copy(self.folder, folder)
        fields = [name for name in ("dtype", "torch_dtype") if name in self._config]
        config = self._config | dict.fromkeys(fields, str(dtype).removeprefix("torch."))
        _write_config(config, folder)

    def _tensors(self, read: Callable[[Entry], Tensor]) -> Iterator[tuple[str, Tensor]]:
        for entry in tqdm(
            self.mapping.entries(bool(self._naming["base"])), "Exporting", unit="tensor"
        ):
            yield from entry.split(read(entry))
            if entry.key == WORDS and self._naming["tied_copy"]:
                yield LM_HEAD, read(entry)
        if (self.folder / _BUFFERS).is_file():
            buffers = Weights([self.folder / _BUFFERS])
            yield from ((name, buffers.read(name)) for name in buffers.shapes)


def _write_config(config: dict[str, Any], folder: Path) -> None:
    """Written anew, since transformers cannot read a file with a BOM."""
    (folder / "config.json").write_text(json.dumps(config, indent=2))
