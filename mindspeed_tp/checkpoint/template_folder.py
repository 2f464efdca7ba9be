"""The `huggingface` folder of a checkpoint, with the imported model's config and tokenizer."""

from __future__ import annotations

import shutil
from pathlib import Path

from mindspeed_tp.checkpoint.folders import new_folder
from mindspeed_tp.checkpoint.torch_dist import TRACKER
from mindspeed_tp.hf import hub
from mindspeed_tp.hf.naming import NAMING

TEMPLATE_FOLDER = "huggingface"


def require_one_model(loaded: Path | None, save: Path) -> None:
    """Refuses a `save` folder that holds a run with another config or tokenizer.

    `loaded` is the checkpoint that this run starts from, or None for a run from scratch.
    """
    kept = save / TEMPLATE_FOLDER
    if loaded and (loaded / TEMPLATE_FOLDER).is_dir():
        if kept.is_dir():
            conflict = _files_in(kept) != _files_in(loaded / TEMPLATE_FOLDER)
        else:
            conflict = (save / TRACKER).exists()
    else:  # Only an import writes `NAMING`, so a folder that the user put there may stay.
        conflict = (kept / NAMING).exists()
    if conflict:
        start = f"from {loaded}" if loaded else "from scratch"
        raise ValueError(
            f"This run starts {start}, but --save {save} holds a run with another config or "
            f"tokenizer. export-hf would use {kept} for both. Choose another folder for --save."
        )


def pass_on(loaded: Path, save: Path) -> None:
    """Copies the `huggingface` folder from `loaded` to `save`, unless `save` has one."""
    if (loaded / TEMPLATE_FOLDER).is_dir() and not (save / TEMPLATE_FOLDER).exists():
        with new_folder(save / TEMPLATE_FOLDER, overwrite=False) as folder:
            shutil.copytree(loaded / TEMPLATE_FOLDER, folder, dirs_exist_ok=True)


def _files_in(folder: Path) -> dict[Path, object]:
    """Returns each file's content. config.json is parsed, since its spacing may differ."""
    config = folder / "config.json"
    return {
        file.relative_to(folder): hub.read_json(file) if file == config else file.read_bytes()
        for file in folder.rglob("*")
        if file.is_file()
    }
