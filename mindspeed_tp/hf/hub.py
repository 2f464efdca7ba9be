"""Finds and reads a Hugging Face model's config. Imports neither torch nor transformers."""

from __future__ import annotations

import importlib
import json
import re
from pathlib import Path
from types import ModuleType
from typing import Any

#: The deepest nesting of objects and lists in a JSON file. Published configs reach about 5.
MAX_NESTING = 100


def optional_import(module: str, extra: str, purpose: str = "This") -> ModuleType:
    """Imports `module`, or says that `purpose` needs it and that the extra `extra` has it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        raise ValueError(
            f"{purpose} needs {package}. Install it, or mindspeed-tp's extra `{extra}`."
        ) from error


def is_hub_name(source: str) -> bool:
    """Returns whether `source` can only mean a model on the hub."""
    return (
        not Path(source).exists()
        and not source.lower().endswith(".json")
        and re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", source) is not None
    )


def config_file(source: str) -> Path:
    """Returns the local config.json of a hub name, a model's folder or a config file."""
    if is_hub_name(source):
        download = optional_import("huggingface_hub", "hf").hf_hub_download
        try:
            return Path(download(source, "config.json"))
        except Exception as error:  # The hub's errors have no common base.
            raise ValueError(
                f"{source} is not a local path, and Hugging Face gave no config.json for it: "
                f"{str(error).splitlines()[0]}"
            ) from error
    file = Path(source, "config.json") if Path(source).is_dir() else Path(source)
    if not file.is_file():
        raise ValueError(f"{file} does not exist. Give a model's name, folder or config.json.")
    return file


def read_json(file: Path) -> dict[str, Any]:
    too_deep = f"{file} is nested more than {MAX_NESTING} levels deep, which is the limit."
    try:
        # As bytes: json then detects a BOM and UTF-16.
        content = json.loads(file.read_bytes(), object_pairs_hook=_unambiguous_object)
    except RecursionError:
        raise ValueError(too_deep) from None
    except ValueError as error:
        raise ValueError(f"{file} is not valid JSON: {error}.") from error
    if _nests_deeper_than(MAX_NESTING, content):
        raise ValueError(too_deep)
    if not isinstance(content, dict):
        raise ValueError(f"{file} must hold a JSON object, not a {type(content).__name__}.")
    return content


def _unambiguous_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    content: dict[str, Any] = {}
    for key, value in pairs:
        if key in content and content[key] != value:
            raise ValueError(f"it gives {key} twice, as {content[key]!r} and {value!r}. Keep one")
        content[key] = value
    return content


def _nests_deeper_than(levels: int, value: object) -> bool:
    if not isinstance(value, (dict, list)):
        return False
    children = value.values() if isinstance(value, dict) else value
    return levels == 0 or any(_nests_deeper_than(levels - 1, child) for child in children)
