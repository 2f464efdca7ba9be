"""A Hugging Face model as the source of an import, and as the template for an export."""

from __future__ import annotations

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import reduce
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from mindspeed_tp import environment
from mindspeed_tp.hf import companions, hf_files, hub, published
from mindspeed_tp.hf.entry import Entry
from mindspeed_tp.hf.mapping import Mapping
from mindspeed_tp.hf.naming import LM_HEAD, NAMING, Naming
from mindspeed_tp.hf.tensor_files import DTYPES, Header, Stored, Writer, tensors_in
from mindspeed_tp.hf.tensors import WORDS, mtp_layers_in, require_shapes

_BUFFERS = "buffers.safetensors"
# Constants that older files store beside the weights.
_BUFFER = re.compile(r".*\.(attn\.(masked_)?bias|rotary_emb\.inv_freq)")


def progress_in_bytes(title: str, total: int) -> tqdm:
    return tqdm(desc=title, total=total, unit="B", unit_scale=True, mininterval=1)


class Source:
    """A model's weights, checked against its config before any is read."""

    def __init__(self, source: str | Path, mtp_layers: int | None = None) -> None:
        """`mtp_layers` is the depth of multi-token prediction that is needed. None takes all."""
        config_file = hub.config_file(str(source))
        written = hub.read_json(config_file)
        self.mapping = Mapping.of(written)
        self.folder = hf_files.locate(source)
        files, sizes = hf_files.weight_files(self.folder), self.mapping.architecture.sizes
        index = [] if files == [self.folder / hf_files.WEIGHTS] else [self.folder / hf_files.INDEX]
        #: Every file that is read.
        self.inputs = [config_file, *files, *index, *companions.find(self.folder)]
        stored = tensors_in(files)
        kept, self._left_out = published.kept_tensors(stored, written)
        self._weights = {name: stored[as_stored] for name, as_stored in kept.items()}
        self._buffers = {
            name: self._weights.pop(name)
            for name in kept
            # A shared expert of no width has empty tensors.
            if _BUFFER.fullmatch(name) or not self._weights[name].header.nbytes
        }
        self._last_joined: tuple[tuple[str, ...], Tensor] | None = None
        mtp = published.mtp_prefixes(kept, sizes.layers)
        headers = _headers(self._weights)
        self.naming = Naming.of(headers, self.mapping.family, sizes.tied, mtp)
        self._check(self.mapping, {name for name in headers if not name.startswith(mtp)})
        self._choose_mtp(mtp, mtp_layers)
        if not self.mapping.architecture.sizes.mtp_layers:  # The naming is then an older import's.
            self.naming = self.naming._replace(fused_mtp_experts=False, no_mtp_copies=False)
        self.entries = self.mapping.entries(self.naming)

    def _choose_mtp(self, prefixes: tuple[str, ...], needed: int | None) -> None:
        """Adds multi-token prediction to the mapping, unless Megatron cannot have it."""
        stored = sum(name.endswith((".eh_proj.weight", "mtp.fc.weight")) for name in self._weights)
        usable, reason = stored, "the model has fewer such layers"
        try:
            if prefixes and needed != 0:
                self._check(self.mapping.with_mtp(stored), self._weights)
        except ValueError as error:
            usable, reason = 0, str(error).rstrip(".")
        if (layers := usable if needed is None else needed) > usable:
            raise ValueError(
                f"The model has mtp_num_layers={needed}, but {self.folder} has weights for {usable}"
                f"{f', since {reason}' if usable < stored else ''}. Lower that number."
            )
        self.mapping = self.mapping.with_mtp(layers)
        if prefixes and layers < max(stored, 1):
            self._left_out.append(
                f"multi-token prediction ({'*, '.join(prefixes)}*), since {reason}"
            )
            kept = (name for name in self._buffers if not name.startswith(prefixes))
            self._buffers = {name: self._buffers[name] for name in kept}

    def _check(self, mapping: Mapping, names: Iterable[str]) -> None:
        """Raises unless the tensors `names` are just those of `mapping`."""
        headers = {name: self._weights[name].header for name in names}
        for name, header in sorted(headers.items()):
            if header.dtype not in DTYPES:
                raise published.quantised(f"{name} is {header.dtype}")
        entries = mapping.entries(self.naming)
        expected = {name: shape for e in entries for name, shape in e.hf_shapes().items()}
        copies = _copies(mapping, self.naming, entries)
        expected |= {name: entry.shape for name, entry in copies.items()}
        found = {name: header.shape for name, header in headers.items()}
        require_shapes(found, expected, f"{self.folder} does not fit its config.json")
        for name, entry in copies.items():
            if not self._weights[name].read().equal(self.read(entry)):
                original = "the embedding: set tie_word_embeddings to false"
                raise ValueError(
                    f"{name} differs from {original if name == LM_HEAD else entry.names[0]}."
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
            stored = {DTYPES[self._weights[name].header.dtype] for name in entry.names}
            for part in entry.parts():
                by_key[part.key] |= {torch.float64} if entry.transform.computes else stored
        return {key: reduce(torch.promote_types, dtypes) for key, dtypes in by_key.items()}

    def read(self, entry: Entry) -> Tensor:
        if entry.start is None:
            return self._joined(entry)
        # A tensor's sections are asked for one after the other.
        if self._last_joined is None or self._last_joined[0] != entry.names:
            self._last_joined = entry.names, self._joined(entry)
        return self._last_joined[1].narrow(0, entry.start, entry.shape[0]).clone()

    def _joined(self, entry: Entry) -> Tensor:
        parts = [self._weights[name].read(entry.row) for name in entry.names]
        return entry.transform.join(parts, entry.model)

    def write_template(self, folder: Path) -> None:
        """Writes what an export needs beside the weights: config, tokenizer and tensor names."""
        folder.mkdir()
        companions.copy(self.folder, folder)
        _write_config(self.mapping.config, folder)
        self.naming.write(folder)
        if self._buffers:
            _copy(self._buffers, Writer({folder / _BUFFERS: _headers(self._buffers)}))


class Template:
    """The config, tokenizer and tensor names that an export copies."""

    def __init__(self, like: str | Path, keys: Iterable[str]) -> None:
        """`keys` are those of Megatron's model, and show whether it has multi-token prediction."""
        config_file = hub.config_file(str(like))
        self.mapping = Mapping.of(hub.read_json(config_file)).with_mtp(mtp_layers_in(keys))
        self.folder = hf_files.locate(like, weights=False)
        naming_file, buffers = self.folder / NAMING, self.folder / _BUFFERS
        #: Every file that is read, if it exists.
        self.inputs = [config_file, naming_file, buffers, *companions.find(self.folder)]
        self._naming = Naming.read(self.folder)
        self._buffers = tensors_in([buffers] if buffers.is_file() else [])

    def write(
        self,
        read: Callable[[Entry], Tensor],
        dtypes: dict[str, torch.dtype],
        folder: Path,
        max_shard_size: int,
    ) -> None:
        """Writes the Hugging Face model into `folder`.

        `read` returns the unsplit tensor of an entry or of a section, without vocabulary padding.
        `dtypes` has the dtype of each Megatron key. `max_shard_size` is in bytes.
        """
        entries = self.mapping.entries(self._naming, stored=dtypes)
        copies = _copies(self.mapping, self._naming, entries)
        entries += [replace(entry, names=(name,)) for name, entry in copies.items()]

        def dtype_of(entry: Entry) -> torch.dtype:
            if not entry.transform.computes:
                return dtypes[entry.parts()[0].key]
            return torch.float32 if self._naming.float32_gated_norm else dtypes[WORDS]

        headers = {
            name: Header.of(dtype_of(entry), shape)
            for entry in entries
            for name, shape in entry.hf_shapes().items()
        }
        writer = hf_files.new_weight_files(
            folder, headers | _headers(self._buffers), max_shard_size
        )
        with progress_in_bytes("Exporting", sum(each.nbytes for each in headers.values())) as bar:
            for entry in entries:
                whole = torch.cat(list(map(read, entry.parts()))) if entry.sections else read(entry)
                for name, part in entry.split(whole):
                    writer.write(name, tensor := part.to(dtype_of(entry)), entry.row)
                    bar.update(tensor.nbytes)
        _copy(self._buffers, writer)
        companions.copy(self.folder, folder)
        config = self.mapping.config
        fields = [name for name in ("dtype", "torch_dtype") if name in config]
        dtype = str(dtypes[WORDS]).removeprefix("torch.")
        _write_config(config | dict.fromkeys(fields, dtype), folder)


def _copies(mapping: Mapping, naming: Naming, entries: list[Entry]) -> dict[str, Entry]:
    keys = mapping.copies(naming).items()
    return {name: next(each for each in entries if each.key == key) for name, key in keys}


def _headers(tensors: dict[str, Stored]) -> dict[str, Header]:
    return {name: stored.header for name, stored in tensors.items()}


def _copy(tensors: dict[str, Stored], writer: Writer) -> None:
    for name, stored in tensors.items():
        if stored.header.nbytes:
            writer.write(name, stored.read())


def _write_config(config: dict[str, Any], folder: Path) -> None:
    """Writes config.json. A plain copy could keep a BOM, which transformers cannot read."""
    (folder / "config.json").write_text(json.dumps(config, indent=2))
