"""The checks of `mindspeed-tp doctor` that need no ranks. They must work when imports fail."""

from __future__ import annotations

import importlib
import os
import platform
from collections import Counter
from collections.abc import Iterator
from importlib import metadata

from packaging.version import Version

from mindspeed_tp import __version__, environment
from mindspeed_tp.cli.doctor.findings import Finding

OLDEST_TORCH = "2.6"
_VARIABLES = ("MINDSPEED_TP_", "NCCL_", "HCCL_", "CUDA_VISIBLE", "CUDA_DEVICE", "ASCEND_RT_")


def findings() -> Iterator[Finding]:
    yield Finding("mindspeed-tp", __version__)
    yield Finding("python", f"{platform.python_version()} on {platform.platform()}")
    for name in sorted(name for name in os.environ if name.startswith(_VARIABLES)):
        yield Finding("variable", f"{name}={os.environ[name]}")
    for subject, part in (("torch", _libraries), ("device", _device), ("megatron", _megatron)):
        try:
            yield from part()
        except Exception as error:
            yield Finding(subject, f"{type(error).__name__}: {error}", "FAIL")
            return
    yield from _kernels()


def _installed(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _libraries() -> Iterator[Finding]:
    torch = Version(metadata.version("torch"))
    recent = Version(torch.base_version) >= Version(OLDEST_TORCH)
    hint = "" if recent else f"; install {OLDEST_TORCH} or newer"
    yield Finding.of_check("torch", f"{torch}{hint}", recent)
    if npu := _installed("torch_npu"):
        fits = Version(npu).release[:3] == torch.release[:3]
        hint = "" if fits else f"; install torch_npu {torch.base_version}, to match torch"
        yield Finding.of_check("torch_npu", npu + hint, fits)
    for package in ("transformer_engine", "apex"):
        yield Finding(package, _installed(package) or "absent")


def _device() -> Iterator[Finding]:
    importlib.import_module("mindspeed_tp.megatron_adaptor")
    import torch

    from mindspeed_tp.backends import current_backend

    device, collectives = current_backend().device, current_backend().collectives
    if current_backend().is_host:
        yield Finding("device", f"cpu, {os.cpu_count()} cores", "ok")
    else:
        devices = f"{torch.cuda.device_count()} x {torch.cuda.get_device_name(0)}"
        runtime = f", CUDA {torch.version.cuda}" if device == "cuda" else ""
        yield Finding("device", f"{device}, {devices}{runtime}", "ok")
    built = getattr(torch.distributed, f"is_{collectives}_available")()
    if built and collectives == "nccl":
        collectives += " " + ".".join(map(str, torch.cuda.nccl.version()))
    yield Finding.of_check("collectives", collectives + ("" if built else " is absent"), built)


def _megatron() -> Iterator[Finding]:
    core = importlib.import_module("megatron.core")
    from mindspeed_tp_patches.engine.versions import TESTED_VERSIONS, megatron_version
    from mindspeed_tp_patches.installation import applied_patches

    where = f"{megatron_version()} in {core.__path__[0]}"
    if megatron_version().public in TESTED_VERSIONS:
        yield Finding("megatron-core", where, "ok")
    else:
        yield Finding("megatron-core", f"{where}; tested: {', '.join(TESTED_VERSIONS)}", "note")
    kinds = Counter(patch.kind for patch in applied_patches())
    listed = ", ".join(f"{kind} {count}" for kind, count in sorted(kinds.items()))
    yield Finding.of_check("patches", f"{kinds.total()} applied: {listed}", bool(kinds))


def _kernels() -> Iterator[Finding]:
    from mindspeed_tp.backends import current_backend, libraries
    from mindspeed_tp.backends.kernels import available

    if _installed("transformer_engine") and current_backend().runs_transformer_engine:
        serves = libraries.has_te()
        detail = "its layers are kept" if serves else "transformer_engine.pytorch does not import"
        yield Finding.of_check("TE", detail, serves)
    chosen = available.chosen(current_backend().device)
    for op in environment.KERNELS:
        yield Finding(op, chosen.get(op, "the plain path"))
