"""Writes output folders that appear only when complete, and never overwrite an input."""

from __future__ import annotations

import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path


@contextmanager
def new_folder(target: str | Path, overwrite: bool, inputs: Iterable[Path] = ()) -> Iterator[Path]:
    """Yields a folder whose files become those of `target` once the block has finished.

    `inputs` has every file that the caller reads.
    """
    target = Path(os.path.realpath(target))
    _require_free(target, overwrite)
    if _contents(target):
        _require_unused(target, [Path.cwd(), *inputs])
    partial = _make_scratch_folder(target, "partial")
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
        if target.exists():
            _replace_contents(target, partial)
        else:
            partial.rename(target)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _contents(target: Path) -> list[Path]:
    """Lists what is in `target`, except for unfinished outputs and `lost+found`."""
    if not target.exists():
        return []
    return [
        path
        for path in target.iterdir()
        if path.name != "lost+found" and not path.name.startswith(f"{target.name}.partial-")
    ]


def _require_free(target: Path, overwrite: bool) -> None:
    if target.is_file():
        raise FileExistsError(f"{target} is a file. Choose another name.")
    if _contents(target) and not overwrite:
        raise FileExistsError(f"{target} exists. Choose another name, or pass --overwrite.")


def _require_unused(target: Path, inputs: list[Path]) -> None:
    # By identity, not by name: a folder that is mounted twice has two real paths.
    needed_by = {
        _identity(folder): path
        for path in inputs
        if path.exists()
        for folder in _folders_on_the_way(path.absolute())
    }
    for folder, _, _ in os.walk(target):
        if path := needed_by.get(_identity(Path(folder))):
            raise ValueError(
                f"{target} holds {path} or what it links to, which is in use. "
                "Choose another folder."
            )


def _folders_on_the_way(path: Path) -> Iterator[Path]:
    """Yields every folder that opening `path` passes through, following each link."""
    for step in (path, *path.parents):
        if step.is_symlink():
            yield from _folders_on_the_way(step.parent / step.readlink())
        elif step.is_dir():
            yield step


def _identity(folder: Path) -> tuple[int, int]:
    status = folder.stat()
    return status.st_dev, status.st_ino


def _make_scratch_folder(target: Path, state: str) -> Path:
    # Inside a target that exists, which may be a mount point or have a read-only parent.
    parent = target if target.exists() else target.parent
    folder = parent / f"{target.name}.{state}-{uuid.uuid4().hex[:8]}"
    try:
        folder.mkdir(parents=True)
    except OSError as error:
        raise OSError(
            f"{target} cannot be written: {error.strerror} in {parent}. Choose another folder."
        ) from error
    return folder


def _flush(folder: Path) -> None:
    for path in folder.rglob("*"):
        if path.is_file():
            with path.open("rb") as file:
                os.fsync(file.fileno())


def _replace_contents(target: Path, partial: Path) -> None:
    """Moves all old files out before moving the new ones in, so that they are never mixed."""
    old_paths, old = _contents(target), _make_scratch_folder(target, "old")
    moves = [(path, old / path.name) for path in old_paths]
    moves += [(path, target / path.name) for path in partial.iterdir()]
    with ExitStack() as undo:
        undo.callback(old.rmdir)
        for before, after in moves:
            before.rename(after)
            undo.callback(after.rename, before)
        undo.pop_all()
    shutil.rmtree(old)
