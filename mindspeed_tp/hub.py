"""Finds and reads a Hugging Face model's config. Imports neither torch nor transformers."""

from __future__ import annotations

import importlib
import json
import re
from pathlib import Path
from typing import Any


def optional_import(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        raise ValueError(
            f"This needs {package}. Install it, or mindspeed-tp's extra `{extra}`."
        ) from error


def is_hub_name(source: str) -> bool:
    """Whether `source` can only mean a model on the hub."""
    return (
        not Path(source).exists()
        and not source.lower().endswith(".json")
        and re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", source) is not None
    )


def config_file(source: str) -> Path:
    """For a model's name on the hub, its folder, or its config file."""
    if is_hub_name(source):
        download = optional_import("huggingface_hub", "hf").hf_hub_download
        try:
            return Path(download(source, "config.json"))
        except Exception as error:  # The hub's errors have no common base.
            raise ValueError(
                f"{source} is no local path, and Hugging Face gave no config.json for it: "
                f"{str(error).splitlines()[0]}"
            ) from error
    file = Path(source, "config.json") if Path(source).is_dir() else Path(source)
    if not file.is_file():
        raise ValueError(f"{file} does not exist. Give a model's name, folder or config.json.")
    return file


def read_json(file: Path) -> dict[str, Any]:
    try:
        content = json.loads(file.read_bytes())  # As bytes: json then detects a BOM and UTF-16.
    except ValueError as error:
        raise ValueError(f"{file} is not valid JSON: {error}.") from error
    if not isinstance(content, dict):
        raise ValueError(f"{file} must hold a JSON object, not a {type(content).__name__}.")
    return content
