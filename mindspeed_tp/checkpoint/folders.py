"""Output folders that appear whole or not at all."""

from __future__ import annotations

import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def new_folder(target: str | Path, overwrite: bool, inputs: Iterable[Path] = ()) -> Iterator[Path]:
    """Yields a folder beside `target`, which takes that name once the block has finished."""
    target = Path(target).resolve()
    for needed in (Path.cwd(), *inputs):
        if needed.resolve().is_relative_to(target):
            raise ValueError(f"{target} holds {needed}, which is in use. Choose another folder.")
    _require_free(target, overwrite)
    partial = _sibling(target, "partial")
    partial.mkdir(parents=True)
    try:
        try:
            yield partial
            _flush(partial)
        except OSError as error:
            free = shutil.disk_usage(partial).free / 1e9
            raise OSError(
                f"{target} was not written: {error}. Its disk has {free:.1f} GB free."
            ) from error
        _require_free(target, overwrite)
        _move(partial, target)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _require_free(target: Path, overwrite: bool) -> None:
    if target.is_file():
        raise FileExistsError(f"{target} is a file. Choose another name.")
    if target.exists() and any(target.iterdir()) and not overwrite:
        raise FileExistsError(f"{target} exists. Choose another name, or pass --overwrite.")


def _sibling(target: Path, state: str) -> Path:
    return target.with_name(f"{target.name}.{state}-{uuid.uuid4().hex[:8]}")


def _flush(folder: Path) -> None:
    for path in folder.rglob("*"):
        if path.is_file():
            with path.open("rb") as file:
                os.fsync(file.fileno())


def _move(partial: Path, target: Path) -> None:
    if not target.exists():
        partial.rename(target)
        return
    old = target.rename(_sibling(target, "old"))
    try:
        partial.rename(target)
    except BaseException:
        old.rename(target)
        raise
    shutil.rmtree(old)
