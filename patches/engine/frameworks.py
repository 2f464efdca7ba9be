"""Patches frameworks such as verl once the user imports them. It imports none itself."""

from __future__ import annotations

import sys
from dataclasses import dataclass, field
from functools import cache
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
    #: The newest first.
    tested: tuple[str, ...]
    #: For a framework that is used from a checkout, and changes too fast for a mere warning.
    refuses_others: bool = False


#: The tested frameworks, by import name.
TESTED = {
    "swift": Framework("ms-swift", ("4.6.0",)),
    "mcore_bridge": Framework("mcore-bridge", ("1.6.5",)),
    "megatron.bridge": Framework("megatron-bridge", ("0.8.0", "0.5.1")),
    "mbridge": Framework("mbridge", ("0.15.1",)),
    "verl": Framework("verl", ("0.9.1",)),
    "slime": Framework("slime", ("0.3.1",), refuses_others=True),
    "nemo_rl": Framework("nemo-rl", ("0.7.0",), refuses_others=True),
}


@dataclass
class _Progress:
    manager: PatchManager = field(default_factory=PatchManager)
    #: The patches that are not yet applied, by target module.
    waiting: dict[str, list[Patch]] = field(default_factory=dict)
    applied: list[Patch] = field(default_factory=list)
    packages: set[str] = field(default_factory=set)
    has_unaligned_model: bool = False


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
    """Applies the waiting patches of every module that has finished importing by now."""
    for name in list(progress.waiting):
        module = sys.modules.get(name)
        if module is None or name not in progress.waiting:
            continue
        is_importing = getattr(module.__spec__, "_initializing", False)
        targets = map(registry.locate, progress.waiting[name])
        if not is_importing or (module is just_imported and all(targets)):
            _apply(progress.waiting.pop(name))


def _apply(patches: list[Patch]) -> None:
    progress.manager.apply(registry.resolve(patches))
    progress.applied += (each for each in patches if each not in registry.skipped)
    package = patches[0].package
    if package not in progress.packages:
        progress.packages.add(package)
        if (version := version_of(package)) not in (tested := TESTED[package]).tested:
            environment.warn_once_per_job(
                f"mindspeed-tp is tested with {tested.distribution} {tested.tested[0]}, not "
                f"with {version}. Compare a few steps with TP 1 before you trust uneven shards."
            )
    if progress.has_unaligned_model:
        require()


@cache
def version_of(package: str) -> str:
    """Returns the version, without the commit that a checkout may append."""
    try:
        version = metadata.version(TESTED[package].distribution)
    except metadata.PackageNotFoundError:  # a checkout
        version = str(getattr(sys.modules[package], "__version__", "an unknown version"))
    return version.partition("+")[0]


def require() -> None:
    """Raises if an imported framework could not be patched for uneven shards."""
    progress.has_unaligned_model = True
    catch_up()
    missing = {each: what for each, what in registry.skipped.items() if each.package in TESTED}
    for module, (first, *_) in progress.waiting.items():
        if first.package in progress.packages and not _exists(module, first.package):
            missing[first] = module
    for each, what in missing.items():
        if each.device is None and not each.if_present:
            raise _refusal(each.package, f"it lacks {what}")
    for package, framework in TESTED.items():
        is_used = framework.refuses_others and package in sys.modules
        if is_used and version_of(package) not in framework.tested:
            raise _refusal(package, "that version is not ported")


def _refusal(package: str, cause: str) -> PatchError:
    name, tested, _ = TESTED[package]
    return PatchError(
        f"mindspeed-tp cannot give {name} {version_of(package)} uneven shards, because {cause}. "
        f"Install {name} {tested[0]}, or use a tensor-parallel size that divides the model."
    )


def _exists(module: str, package: str) -> bool:
    inside = module.removeprefix(f"{package}.").split(".")
    folders = sys.modules[package].__path__
    return any(Path(folder, *inside).with_suffix(".py").is_file() for folder in folders)
