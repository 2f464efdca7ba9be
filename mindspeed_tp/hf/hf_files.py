"""A Hugging Face model's folder, and the files that its weights are spread over."""

from __future__ import annotations

import json
import re
from pathlib import Path

from mindspeed_tp.hf import companions, hub
from mindspeed_tp.hf.tensor_files import Header, Writer

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
_UNITS = {"": 1, "K": 10**3, "M": 10**6, "G": 10**9, "KI": 2**10, "MI": 2**20, "GI": 2**30}


def locate(source: str | Path, weights: bool = True) -> Path:
    """Returns the model's folder. A model on the hub is downloaded first."""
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


def weight_files(folder: Path) -> list[Path]:
    if (folder / WEIGHTS).is_file():
        return [folder / WEIGHTS]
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
    return [folder / name for name in sorted(set(files.values()))]


def new_weight_files(folder: Path, headers: dict[str, Header], max_shard_size: int) -> Writer:
    """Creates files of up to `max_shard_size` bytes. A larger tensor gets its own file."""
    split = hub.optional_import("huggingface_hub", "hf").split_state_dict_into_shards_factory(
        headers,
        get_storage_size=lambda header: header.nbytes,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=max_shard_size,
    )
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        (folder / INDEX).write_text(json.dumps(index, indent=2))
    files = split.filename_to_tensors.items()
    return Writer({folder / file: {name: headers[name] for name in names} for file, names in files})
