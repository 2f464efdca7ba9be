"""Installs the patches, either all or none, and uninstalls them."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

import wrapt

from mindspeed_tp import environment
from mindspeed_tp.backends import cpu, current_backend, libraries, npu
from mindspeed_tp.errors import PatchError
from mindspeed_tp_patches.engine import frameworks, registry
from mindspeed_tp_patches.engine.manager import PatchManager
from mindspeed_tp_patches.engine.versions import (
    LACKS_TARGETS_FOR_EXPERTS,
    TESTED_VERSIONS,
    megatron_version,
    require_recent,
)
from mindspeed_tp_patches.frameworks.without_te import FINDER

# MindSpeed replaces the very functions that are wrapped here.
_MINDSPEED_ADAPTORS = ("mindspeed.megatron_adaptor", "mindspeed_llm.megatron_adaptor")

_torch, _device, _shards, _training = PatchManager(), PatchManager(), PatchManager(), PatchManager()
_wanted = False
#: The modules with patches `on_import` that the program has imported.
_imported: set[str] = set()
#: The areas to which `keep_only` has limited the patches, if it has.
_kept: tuple[str, ...] | None = None


def install() -> None:
    """Sets up the device now, and patches Megatron now or as soon as it is imported.

    Importing Megatron from here would shadow a checkout that the script puts on `sys.path` later.
    """
    global _wanted
    if _wanted:
        return
    for adaptor in _MINDSPEED_ADAPTORS:
        wrapt.register_post_import_hook(_refuse_mindspeed, adaptor)
    # A mistyped value should stop the job now, not at the first model.
    environment.forced()
    environment.plain_kernels()
    environment.load_balancing()
    device = current_backend().device
    if device == "cpu":
        _torch.apply(cpu.redirections())
    elif device == "npu":
        _torch.apply(npu.redirections())
    _wanted = True
    FINDER.install()
    wrapt.register_post_import_hook(_patch_core, "megatron.core")
    wrapt.register_post_import_hook(_patch_training, "megatron.training")


def _refuse_mindspeed(module: ModuleType) -> None:
    raise PatchError(
        f"{module.__name__} and mindspeed_tp.megatron_adaptor patch the same parts of Megatron. "
        "Import only one of them."
    )


def uninstall() -> None:
    global _wanted, _kept
    _wanted, _kept = False, None
    frameworks.undo()
    FINDER.uninstall()
    for manager in (_training, _shards, _device, _torch):
        manager.undo()


def keep_only(*areas: str) -> None:
    """Undoes megatron.core's patches, except the device's and those in the modules `areas`."""
    _limit_to(areas)


def _limit_to(areas: tuple[str, ...] | None) -> None:
    global _kept
    _kept = areas
    _shards.undo()
    _shards.apply(registry.resolve(_shard_patches()))


@contextmanager
def stock_megatron(*areas: str) -> Iterator[None]:
    """Runs a block on stock Megatron, keeping only the patches of the device and of `areas`."""
    _limit_to(areas)
    try:
        yield
    finally:
        _limit_to(None)


def applied_patches() -> list[registry.Patch]:
    managers = {"megatron.core": _shards, "megatron.training": _training}
    wanted = (each for package in managers if managers[package] for each in _patches_of(package))
    applied = [each for each in wanted if each.releases.hold() and each not in registry.skipped]
    return applied + frameworks.progress.applied


def _patches_of(package: str) -> list[registry.Patch]:
    devices = None, current_backend().device
    return [
        each
        for each in registry.declared_patches()
        if each.package == package and each.device in devices
        if not each.with_te or libraries.has_te()
        if each.only_if is None or each.only_if()
        if not each.on_import or each.module in _imported
    ]


def _shard_patches() -> list[registry.Patch]:
    patches = (each for each in _patches_of("megatron.core") if each.device is None)
    return [each for each in patches if _kept is None or each.area in _kept]


def _patch_late(module: ModuleType) -> None:
    if module.__name__ in _imported:
        return
    _imported.add(module.__name__)
    due = (each for each in _shard_patches() if each.on_import and each.module == module.__name__)
    if _wanted:
        _shards.apply(registry.resolve(due))


@contextmanager
def _all_or_none() -> Iterator[None]:
    try:
        yield
    except BaseException:
        uninstall()
        raise


def _patch_training(training: ModuleType) -> None:
    if _wanted and not _training:
        with _all_or_none():
            _training.apply(registry.resolve(_patches_of(training.__name__)))


def _patch_core(core: ModuleType) -> None:
    if not _wanted or _shards:
        return
    with _all_or_none():
        require_recent()
        patches = _patches_of(core.__name__)
        registry.resolve(patches)  # All targets are found before any is patched.
        from mindspeed_tp_patches.devices.eager import eager_functions
        from mindspeed_tp_patches.stand_ins import triton
        from mindspeed_tp_patches.stand_ins.te_imports import missing_te_names

        _device.apply(registry.resolve(each for each in patches if each.device))
        _device.apply(missing_te_names())
        triton.stand_in_if_absent()
        if not current_backend().runs_nvidia_libraries:
            _device.apply(eager_functions())
        _shards.apply(registry.resolve(_shard_patches()))  # wraps the device's patches
        for name in {each.module for each in registry.declared_patches() if each.on_import}:
            wrapt.register_post_import_hook(_patch_late, name)
    if megatron_version().public not in TESTED_VERSIONS:
        environment.warn_once_per_job(
            f"mindspeed-tp is tested with megatron-core {', '.join(TESTED_VERSIONS)}, not with "
            f"{megatron_version()}. `mindspeed-tp demo` checks it against a one-rank run."
        )
    if registry.skipped and not LACKS_TARGETS_FOR_EXPERTS.hold():
        environment.warn_once_per_job(
            "mindspeed-tp skips some optional patches and checks, because this megatron-core "
            f"lacks {', '.join(registry.skipped.values())}."
        )
    frameworks.watch([each for package in frameworks.TESTED for each in _patches_of(package)])
