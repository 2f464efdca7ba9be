"""Applies the patches, all or none, and takes them back."""

from __future__ import annotations

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

import wrapt
from packaging.version import Version

from mindspeed_tp import environment
from mindspeed_tp.backends import cpu, current_backend, npu
from mindspeed_tp.errors import PatchError
from mindspeed_tp_patches.engine import registry
from mindspeed_tp_patches.engine.ledger import Ledger

TESTED_VERSIONS = ("0.16.1", "0.19.0", "0.19.2", "0.21.0")
AREAS = (
    "guards.agreement",
    "shards.attention",
    "shards.checkpoints",
    "shards.config",
    "devices.cpu",
    "shards.cross_attention",
    "shards.data_parallel",
    "stand_ins.te_specs",
    "entry.generation",
    "shards.latent_attention",
    "entry.lengths",
    "shards.linears",
    "shards.loss",
    "shards.mappings",
    "shards.mlp",
    "entry.models",
    "shards.moe",
    "shards.mtp",
    "stand_ins.norm",
    "devices.npu",
    "upstream_fixes.optimizer_state",
    "entry.pipeline",
    "shards.recomputation",
    "guards.unsupported",
    "shards.router",
    "training.flags",
    "training.checkpoints",
    "shards.vocabulary",
)

# MindSpeed replaces the very functions that are wrapped here.
_RIVALS = ("mindspeed.megatron_adaptor", "mindspeed_llm.megatron_adaptor")

_torch, _device, _shards, _training = Ledger(), Ledger(), Ledger(), Ledger()
_wanted = False


def install() -> None:
    """Sets up the device now, and patches Megatron now or as soon as it is imported.

    Importing Megatron from here would shadow a checkout that the script puts on `sys.path` later.
    """
    global _wanted
    if _wanted:
        return
    for rival in _RIVALS:
        wrapt.register_post_import_hook(_refuse_rival, rival)
    # A mistyped value should stop the job now, not at the first model.
    environment.forced()
    environment.even_logits()
    device = current_backend().device
    if device == "cpu":
        _torch.apply(cpu.redirections())
    elif device == "npu":
        _torch.apply(npu.redirections())
    _wanted = True
    wrapt.register_post_import_hook(_patch_megatron, "megatron.core")
    wrapt.register_post_import_hook(_patch_training, "megatron.training")


def _refuse_rival(module: ModuleType) -> None:
    raise PatchError(
        f"{module.__name__} and mindspeed_tp.megatron_adaptor patch the same parts of Megatron. "
        "Import only one of them."
    )


def uninstall() -> None:
    global _wanted
    _wanted = False
    for ledger in (_training, _shards, _device, _torch):
        ledger.undo()


def keep_only(*areas: str) -> None:
    """Leaves the device's patches, and of the others those of `areas`."""
    modules = [f"{__package__}.{area}" for area in areas]
    kept = [patch for patch in _patches_for(None) if patch.wrapper.__module__ in modules]
    _shards.undo()
    _shards.apply(registry.resolve(kept, megatron_version()))


@contextmanager
def stock_megatron(*areas: str) -> Iterator[None]:
    """Megatron as it ships, but for the device and `areas`: the yardstick of tests and the demo."""
    keep_only(*areas)
    try:
        yield
    finally:
        keep_only(*AREAS)


def megatron_version() -> Version:
    # Not the package metadata: that may describe a wheel which a checkout overrides.
    return Version(importlib.import_module("megatron.core").__version__)


def declared_patches() -> list[registry.Patch]:
    for area in AREAS:
        try:
            importlib.import_module(f".{area}", __package__)
        except ImportError as error:
            if not str(error.name).startswith("megatron"):
                raise
            raise registry.missing_targets(
                [f"what it needs ({error})"], megatron_version()
            ) from error
    return registry.PATCHES


def applied_patches() -> list[registry.Patch]:
    version, devices = megatron_version(), (None, current_backend().device)
    ledgers = {"megatron.core": _shards, "megatron.training": _training}
    return [
        each
        for each in declared_patches()
        if ledgers[each.package] and each.device in devices and each.fits(version)
    ]


def _patches_for(device: str | None, package: str = "megatron.core") -> list[registry.Patch]:
    return [p for p in declared_patches() if (p.device, p.package) == (device, package)]


def _patch_training(training: ModuleType) -> None:
    if not _wanted or _training:
        return
    try:
        for device in (current_backend().device, None):  # in turn, so that both may wrap a target
            patches = _patches_for(device, training.__name__)
            _training.apply(registry.resolve(patches, megatron_version()))
    except BaseException:
        uninstall()
        raise


def _patch_megatron(core: ModuleType) -> None:
    if not _wanted or _shards:
        return
    version, device = megatron_version(), current_backend().device
    try:
        # All targets are found before any is patched.
        for_device = registry.resolve(_patches_for(device), version)
        registry.resolve(_patches_for(None), version)
    except BaseException:
        uninstall()
        raise
    if device != "cuda":
        from mindspeed_tp_patches.devices.eager import eager_functions

        for_device += eager_functions()
    _device.apply(for_device)
    _shards.apply(registry.resolve(_patches_for(None), version))  # wrapping what is there now
    if version.public not in TESTED_VERSIONS:
        environment.warn_once_per_job(
            f"mindspeed-tp is tested with megatron-core {', '.join(TESTED_VERSIONS)}, not with "
            f"{version}. `mindspeed-tp demo` checks it against a one-rank run."
        )
