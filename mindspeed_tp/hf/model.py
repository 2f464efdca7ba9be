"""A Hugging Face model as the source of an import, and as the template for an export."""

from __future__ import annotations

import json
import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import reduce
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from mindspeed_tp import environment
from mindspeed_tp.hf import companions, hf_files, hub, published
from mindspeed_tp.hf.mapping import LM_HEAD, Entry, Mapping, Naming
from mindspeed_tp.hf.tensor_files import DTYPES, Header, Stored, Writer, tensors_in
from mindspeed_tp.hf.tensors import WORDS, require_shapes

NAMING, _BUFFERS = "mindspeed_tp_naming.json", "buffers.safetensors"
_NAMING_FORMAT = 1
# Constants that older files store beside the weights.
_BUFFER = re.compile(r".*\.(attn\.(masked_)?bias|rotary_emb\.inv_freq)")


def progress_in_bytes(title: str, total: int) -> tqdm:
    return tqdm(desc=title, total=total, unit="B", unit_scale=True, mininterval=1)


class Source:
    """A model's weights, checked against its config before any is read."""

    def __init__(self, source: str | Path) -> None:
        config_file = hub.config_file(str(source))
        written = hub.read_json(config_file)
        self.mapping = Mapping.of(written)
        self.folder = hf_files.locate(source)
        files, sizes = hf_files.weight_files(self.folder), self.mapping.architecture.sizes
        index = [] if files == [self.folder / hf_files.WEIGHTS] else [self.folder / hf_files.INDEX]
        #: Every file that is read.
        self.inputs = [config_file, *files, *index, *companions.find(self.folder)]
        stored = tensors_in(files)
        kept, self._left_out = published.kept_tensors(stored, written, sizes.layers)
        self._weights = {name: stored[as_stored] for name, as_stored in kept.items()}
        self._buffers = {
            name: self._weights.pop(name)
            for name in kept
            # A shared expert of no width has empty tensors.
            if _BUFFER.fullmatch(name) or not self._weights[name].header.nbytes
        }
        self.naming = Naming(
            base=any(name.startswith(self.mapping.family.base) for name in kept),
            tied_copy=sizes.tied and LM_HEAD in kept,
            fused_experts=any(name.endswith(".experts.down_proj") for name in kept),
        )
        self.entries = self.mapping.entries(self.naming)
        self._check()

    def _check(self) -> None:
        for name, stored in self._weights.items():
            if stored.header.dtype not in DTYPES:
                raise published.quantised(f"{name} is {stored.header.dtype}")
        expected = {name: shape for e in self.entries for name, shape in e.hf_shapes().items()}
        found = {name: stored.header.shape for name, stored in self._weights.items()}
        words = next(entry for entry in self.entries if entry.key == WORDS)
        if self.naming.tied_copy:
            expected[LM_HEAD] = words.shape
        require_shapes(found, expected, f"{self.folder} does not fit its config.json")
        if self.naming.tied_copy and not self._weights[LM_HEAD].read().equal(self.read(words)):
            raise ValueError(
                f"{LM_HEAD} differs from the embedding: set tie_word_embeddings to false."
            )

    def warn_of_left_out_parts(self) -> None:
        if self._left_out:
            environment.warn_once_per_job(
                f"mindspeed-tp loads the model in {self.folder} without "
                f"{' and '.join(self._left_out)}. An export will lack that too, and its config "
                "will say so."
            )

    def dtypes(self) -> dict[str, torch.dtype]:
        """Returns, for each Megatron key, a dtype that holds all of its tensors exactly."""
        by_key: dict[str, set[torch.dtype]] = defaultdict(set)
        for entry in self.entries:
            by_key[entry.key] |= {DTYPES[self._weights[n].header.dtype] for n in entry.names}
        return {key: reduce(torch.promote_types, dtypes) for key, dtypes in by_key.items()}

    def read(self, entry: Entry) -> Tensor:
        parts = [self._weights[name].read(entry.row) for name in entry.names]
        return entry.transform.join(parts, entry.model)

    def write_template(self, folder: Path) -> None:
        """Writes what an export needs beside the weights: config, tokenizer and tensor names."""
        folder.mkdir()
        companions.copy(self.folder, folder)
        _write_config(self.mapping.config, folder)
        naming = {"format": _NAMING_FORMAT, **self.naming._asdict()}
        if not self.naming.fused_experts:  # Omitted, so that the file equals older imports'.
            del naming["fused_experts"]
        (folder / NAMING).write_text(json.dumps(naming))
        if self._buffers:
            _copy(self._buffers, Writer({folder / _BUFFERS: _headers(self._buffers)}))


class Template:
    """The config, tokenizer and tensor names that an export copies."""

    def __init__(self, like: str | Path) -> None:
        config_file = hub.config_file(str(like))
        self.mapping = Mapping.of(hub.read_json(config_file))
        self.folder = hf_files.locate(like, weights=False)
        naming_file, buffers = self.folder / NAMING, self.folder / _BUFFERS
        #: Every file that is read, if it exists.
        self.inputs = [config_file, naming_file, buffers, *companions.find(self.folder)]
        naming = hub.read_json(naming_file) if naming_file.is_file() else {}
        if naming.get("format", _NAMING_FORMAT) != _NAMING_FORMAT:
            raise ValueError(f"{naming_file} needs a newer mindspeed-tp.")
        self._naming = Naming(
            **{name: bool(naming[name]) for name in naming.keys() & Naming._fields}
        )
        self._buffers = tensors_in([buffers] if buffers.is_file() else [])

    def write(
        self,
        read: Callable[[Entry], Tensor],
        dtypes: dict[str, torch.dtype],
        folder: Path,
        max_shard_size: int,
    ) -> None:
        """Writes the Hugging Face model into `folder`.

        `read` returns an entry's unsplit tensor, of shape `entry.shape`, so without vocabulary
        padding. `dtypes` has the dtype of each Megatron key. `max_shard_size` is in bytes.
        """
        entries = self.mapping.entries(self._naming, stored=dtypes)
        if self._naming.tied_copy:
            entries.append(replace(next(e for e in entries if e.key == WORDS), names=(LM_HEAD,)))
        headers = {
            name: Header.of(dtypes[entry.key], shape)
            for entry in entries
            for name, shape in entry.hf_shapes().items()
        }
        writer = hf_files.new_weight_files(
            folder, headers | _headers(self._buffers), max_shard_size
        )
        with progress_in_bytes("Exporting", sum(each.nbytes for each in headers.values())) as bar:
            for entry in entries:
                for name, tensor in entry.split(read(entry)):
                    writer.write(name, tensor, entry.row)
                    bar.update(tensor.nbytes)
        _copy(self._buffers, writer)
        companions.copy(self.folder, folder)
        config = self.mapping.config
        fields = [name for name in ("dtype", "torch_dtype") if name in config]
        dtype = str(dtypes[WORDS]).removeprefix("torch.")
        _write_config(config | dict.fromkeys(fields, dtype), folder)


def _headers(tensors: dict[str, Stored]) -> dict[str, Header]:
    return {name: stored.header for name, stored in tensors.items()}


def _copy(tensors: dict[str, Stored], writer: Writer) -> None:
    for name, stored in tensors.items():
        if stored.header.nbytes:
            writer.write(name, stored.read())


def _write_config(config: dict[str, Any], folder: Path) -> None:
    """Writes config.json. A plain copy could keep a BOM, which transformers cannot read."""
    (folder / "config.json").write_text(json.dumps(config, indent=2))
