"""The folder beside a checkpoint's iterations with the config and tokenizer that it began as."""

from __future__ import annotations

import shutil
from pathlib import Path

from mindspeed_tp.checkpoint.folders import new_folder
from mindspeed_tp.checkpoint.torch_dist import TRACKER
from mindspeed_tp.hf import hub
from mindspeed_tp.hf.model import NAMING

PATTERN_FOLDER = "huggingface"


def require_one_model(loaded: Path | None, save: Path) -> None:
    """All iterations in `save` share one pattern. `loaded` is None for a run from scratch."""
    kept = save / PATTERN_FOLDER
    if loaded and (loaded / PATTERN_FOLDER).is_dir():
        if kept.is_dir():
            conflict = _files_in(kept) != _files_in(loaded / PATTERN_FOLDER)
        else:
            conflict = (save / TRACKER).exists()
    else:  # Only an import writes that file, so a folder that the user put there may stay.
        conflict = (kept / NAMING).exists()
    if conflict:
        start = f"from {loaded}" if loaded else "from scratch"
        raise ValueError(
            f"This run starts {start}, but --save {save} holds a run with another config or "
            f"tokenizer. export-hf would take {kept} for both. Choose another folder for --save."
        )


def pass_on(loaded: Path, save: Path) -> None:
    if (loaded / PATTERN_FOLDER).is_dir() and not (save / PATTERN_FOLDER).exists():
        with new_folder(save / PATTERN_FOLDER, overwrite=False) as folder:
            shutil.copytree(loaded / PATTERN_FOLDER, folder, dirs_exist_ok=True)


def _files_in(folder: Path) -> dict[Path, object]:
    """The config counts by its content, since releases write it with different spacing."""
    config = folder / "config.json"
    return {
        file.relative_to(folder): hub.read_json(file) if file == config else file.read_bytes()
        for file in folder.rglob("*")
        if file.is_file()
    }
