"""Chooses the backend: Ascend, then CUDA, then the CPU."""

from __future__ import annotations

import importlib
import importlib.util
import os
from functools import cache
from pathlib import Path

import mindspeed_tp
from mindspeed_tp import environment
from mindspeed_tp.backends.abilities import BACKENDS, Backend
from mindspeed_tp.errors import DeviceError

_NPU_HINT = "source CANN's set_env.sh, and pair a CPU build of torch with that version's torch_npu"

try:
    import torch
except RuntimeError as error:  # torch loads an installed torch_npu by itself.
    if "torch_npu" not in str(error):
        raise
    raise DeviceError(
        f"torch_npu is installed but does not load ({error.__cause__ or error}); {_NPU_HINT}. "
        "To run without it, set TORCH_DEVICE_BACKEND_AUTOLOAD=0."
    ) from error


@cache
def current_backend() -> Backend:
    """Returns this process's backend, which is detected on the first call."""
    return detect()


def installation_facts() -> dict[str, object]:
    """Returns the settings that must be equal on all ranks of a job."""
    strategy = os.environ.get(environment.COLLECTIVES, "").strip().lower()
    return {
        "mindspeed-tp's version": mindspeed_tp.__version__,
        "the device": current_backend().device,
        environment.COLLECTIVES: strategy or None,
        environment.SHARE: environment.load_balancing(),
        environment.WEIGHTS: environment.speeds(),
    }


def detect(dev: Path = Path("/dev"), warn: bool = True) -> Backend:
    variable = environment.DEVICE
    if device := environment.choice(variable, BACKENDS):
        if reason := _why_unusable(device):
            raise DeviceError(
                f"{variable}={device}, but {reason}. "
                f"Unset {variable} to detect the device, or set it to cpu."
            )
        return BACKENDS[device]

    reasons = {"npu": _why_unusable("npu")}
    if reasons["npu"] is None:
        return BACKENDS["npu"]
    if warn and importlib.util.find_spec("torch_npu"):
        environment.warn_once_per_job(f"mindspeed-tp does not use Ascend: {reasons['npu']}.")
    reasons["cuda"] = _why_unusable("cuda")
    if reasons["cuda"] is None:
        return BACKENDS["cuda"]
    for device, reason in reasons.items():
        if files := sorted(dev.glob(str(BACKENDS[device].device_files))):
            raise DeviceError(
                f"This machine has an accelerator ({files[0]}), but {reason}. "
                f"Fix that, or set {variable}=cpu to train on the CPU."
            )
    if warn:
        rule = "=" * 79
        environment.warn_once_per_job(
            f"{rule}\nmindspeed-tp WARNING: no GPU or NPU found, so this job runs on the CPU.\n"
            f"CUDA calls go to the CPU and NCCL groups to gloo. Set {variable}=cpu\n"
            f"if that is what you want, or {variable}=cuda or npu to stop instead.\n{rule}"
        )
    return BACKENDS["cpu"]


def _why_unusable(device: str) -> str | None:
    if device == "npu":
        return _why_no_npu()
    if device == "cuda" and not torch.backends.cuda.is_built():
        return f"torch {torch.__version__} was built without CUDA"
    if device == "cuda" and not torch.cuda.is_available():
        return "torch finds no usable GPU (check the driver and CUDA_VISIBLE_DEVICES)"
    return None


def _why_no_npu() -> str | None:
    if importlib.util.find_spec("torch_npu") is None:
        return "torch_npu is not installed (install mindspeed-tp's `npu` extra)"
    try:
        torch_npu = importlib.import_module("torch_npu")
    except Exception as error:  # A missing CANN raises ImportError, OSError or RuntimeError.
        return f"torch_npu does not load ({error}); {_NPU_HINT}"
    if not torch_npu.npu.is_available():
        return "torch_npu finds no usable NPU (check the driver and ASCEND_RT_VISIBLE_DEVICES)"
    return None
