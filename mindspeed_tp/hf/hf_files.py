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
    shards: list[dict[str, Header]] = [{}]
    filled = 0
    for name, header in headers.items():
        if shards[-1] and filled + header.nbytes > max_shard_size:
            shards.append({})
            filled = 0
        shards[-1][name] = header
        filled += header.nbytes
    if len(shards) == 1:
        return Writer({folder / WEIGHTS: headers})
    files = {
        folder / f"model-{number:05d}-of-{len(shards):05d}.safetensors": shard
        for number, shard in enumerate(shards, 1)
    }
    index = {
        "metadata": {"total_size": sum(header.nbytes for header in headers.values())},
        "weight_map": {name: file.name for file, shard in files.items() for name in shard},
    }
    (folder / INDEX).write_text(json.dumps(index, indent=2))
    return Writer(files)
