"""Patches of other packages. Each is applied when its module is imported, and never imports it."""

from __future__ import annotations

import sys
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import wrapt

from mindspeed_tp import environment
from mindspeed_tp.errors import PatchError
from mindspeed_tp_patches.engine import registry
from mindspeed_tp_patches.engine.manager import PatchManager
from mindspeed_tp_patches.engine.registry import Patch


class Framework(NamedTuple):
    distribution: str
    tested: str


#: By the name that is imported.
TESTED = {
    "swift": Framework("ms-swift", "4.6.0"),
    "mcore_bridge": Framework("mcore-bridge", "1.6.5"),
    "megatron.bridge": Framework("megatron-bridge", "0.8.0"),
    "mbridge": Framework("mbridge", "0.15.1"),
    "verl": Framework("verl", "0.9.1"),
}


class _Progress:
    def __init__(self) -> None:
        self.manager = PatchManager()
        #: By their module.
        self.waiting: dict[str, list[Patch]] = {}
        self.applied: list[Patch] = []
        self.packages: set[str] = set()
        self.has_unaligned_model = False


progress = _Progress()


def watch(patches: list[Patch]) -> None:
    for each in patches:
        progress.waiting.setdefault(each.module, []).append(each)
    for module in list(progress.waiting):
        wrapt.register_post_import_hook(catch_up, module)


def undo() -> None:
    progress.manager.undo()
    vars(progress).update(vars(_Progress()))


def catch_up(just_imported: object = None) -> None:
    """A module that was half built at its own turn, when it imported Megatron, gets a later one."""
    for name in list(progress.waiting):
        module = sys.modules.get(name)
        if module is None or name not in progress.waiting:
            continue
        is_running = getattr(module.__spec__, "_initializing", False)
        if not is_running or (module is just_imported and _has_targets(name)):
            _apply(progress.waiting.pop(name))


def _has_targets(module: str) -> bool:
    return all(map(registry.locate, progress.waiting[module]))


def _apply(patches: list[Patch]) -> None:
    progress.manager.apply(registry.resolve(patches))
    progress.applied += (each for each in patches if each not in registry.left_out)
    package = patches[0].package
    if package not in progress.packages:
        progress.packages.add(package)
        if (version := version_of(package)) != (tested := TESTED[package]).tested:
            environment.warn_once_per_job(
                f"mindspeed-tp is tested with {tested.distribution} {tested.tested}, not with "
                f"{version}. Compare a few steps with TP 1 before you trust uneven shards."
            )
    if progress.has_unaligned_model:
        require()


def version_of(package: str) -> str:
    try:
        return metadata.version(TESTED[package].distribution)
    except metadata.PackageNotFoundError:  # a checkout
        return str(getattr(sys.modules[package], "__version__", "an unknown version"))


def require() -> None:
    """Before a model gets the unaligned layers, which an unpatched framework would cut wrongly."""
    progress.has_unaligned_model = True
    catch_up()
    missing = {each: what for each, what in registry.left_out.items() if each.package in TESTED}
    for module, (first, *_) in progress.waiting.items():
        if first.package in progress.packages and not _exists(module, first.package):
            missing[first] = module
    for each, what in missing.items():
        if each.device is None:
            name, tested = TESTED[each.package]
            raise PatchError(
                f"mindspeed-tp cannot give {name} {version_of(each.package)} uneven shards, "
                f"because it lacks {what}. Install {name} {tested}, or use a tensor-parallel size "
                "that divides the model."
            )


def _exists(module: str, package: str) -> bool:
    inside = module.removeprefix(f"{package}.").split(".")
    folders = sys.modules[package].__path__
    return any(Path(folder, *inside).with_suffix(".py").is_file() for folder in folders)
