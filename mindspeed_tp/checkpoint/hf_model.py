"""A Hugging Face model as the source of Megatron's tensors, and as the pattern for an export."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch import Tensor
from tqdm import tqdm

from mindspeed_tp import hub
from mindspeed_tp.checkpoint import hf_files
from mindspeed_tp.checkpoint.architecture import WORDS
from mindspeed_tp.checkpoint.hf_files import Weights
from mindspeed_tp.checkpoint.mapping import LM_HEAD, Entry, Mapping

_NAMING, _BUFFERS = "mindspeed_tp_naming.json", "buffers.safetensors"
_NAMING_FORMAT = 1
# Constants that older files store beside the weights.
_BUFFER = re.compile(r".*\.(attn\.(masked_)?bias|rotary_emb\.inv_freq)")


class Source:
    """A model's weights, checked against its config before any is read."""

    def __init__(self, source: str | Path) -> None:
        self._config_file = hub.config_file(str(source))
        self.mapping = Mapping.of(hub.read_json(self._config_file))
        self.folder = hf_files.locate(source)
        self._weights = weights = Weights.in_folder(self.folder)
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

    def dtype(self, entry: Entry) -> torch.dtype:
        """The one that holds all layers' tensors under this key exactly."""
        names = (name for each in self.entries if each.key == entry.key for name in each.names)
        dtypes = {hf_files.DTYPES[self._weights.dtypes[name]] for name in names}
        if len(dtypes) == 1:
            return dtypes.pop()
        return torch.float64 if torch.float64 in dtypes else torch.float32

    def read(self, entry: Entry) -> Tensor:
        return entry.join(self._weights.read)

    def write_pattern(self, folder: Path) -> None:
        """All that an export needs to give this model back, but for its weights."""
        folder.mkdir()
        hf_files.copy_companions(self.folder, folder)
        (folder / "config.json").write_bytes(self._config_file.read_bytes())
        naming = {"format": _NAMING_FORMAT, "base": self._with_base, "tied_copy": self._tied_copy}
        (folder / _NAMING).write_text(json.dumps(naming))
        if self._buffers:
            buffers = {name: self._weights.read(name) for name in self._buffers}
            hf_files.save_file(buffers, folder / _BUFFERS)


class Pattern:
    """The config, tokenizer and tensor names that an export takes."""

    def __init__(self, like: str | Path) -> None:
        self.folder = hf_files.locate(like, weights=False)
        self._config = hub.read_json(self.folder / "config.json")
        self.mapping = Mapping.of(self._config)
        self._naming = {"format": _NAMING_FORMAT, "base": True, "tied_copy": False}
        if (self.folder / _NAMING).is_file():
            self._naming = hub.read_json(self.folder / _NAMING)
        if self._naming.get("format") != _NAMING_FORMAT:
            raise ValueError(f"{self.folder / _NAMING} needs a newer mindspeed-tp.")

    def write(
        self, read: Callable[[Entry], Tensor], dtype: torch.dtype, folder: Path, max_shard_size: int
    ) -> None:
        """`read` gives Megatron's whole tensor, without the vocabulary's padding."""
        hf_files.write_weights(self._tensors(read), folder, max_shard_size)
        hf_files.copy_companions(self.folder, folder)
        fields = [name for name in ("dtype", "torch_dtype") if name in self._config]
        config = self._config | dict.fromkeys(fields, str(dtype).removeprefix("torch."))
        (folder / "config.json").write_text(json.dumps(config, indent=2))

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
