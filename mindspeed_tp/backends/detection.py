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

_NPU_ADVICE = (
    "source CANN's set_env.sh, and pair a CPU build of torch with that version's torch_npu"
)

try:
    import torch
except RuntimeError as error:  # torch loads an installed torch_npu by itself.
    if "torch_npu" not in str(error):
        raise
    raise DeviceError(
        f"torch_npu is installed but does not load ({error.__cause__ or error}); {_NPU_ADVICE}. "
        "To run without it, set TORCH_DEVICE_BACKEND_AUTOLOAD=0."
    ) from error


@cache
def current_backend() -> Backend:
    """Detected once per process."""
    return detect()


def installation_facts() -> dict[str, object]:
    """What all ranks of a job must have in common."""
    return {
        "mindspeed-tp's version": mindspeed_tp.__version__,
        "the device": current_backend().device,
        environment.COLLECTIVES: os.environ.get(environment.COLLECTIVES, "").strip().lower()
        or None,
        environment.SHARE: environment.load_balancing(),
    }


def detect(dev: Path = Path("/dev"), warn: bool = True) -> Backend:
    variable = environment.DEVICE
    if device := environment.choice(variable, BACKENDS):
        if obstacle := obstacle_to(device):
            raise DeviceError(
                f"{variable}={device}, but {obstacle}. "
                f"Unset {variable} to detect the device, or set it to cpu."
            )
        return BACKENDS[device]

    obstacles = {"npu": obstacle_to("npu")}
    if obstacles["npu"] is None:
        return BACKENDS["npu"]
    if warn and importlib.util.find_spec("torch_npu"):
        environment.warn_once_per_job(f"mindspeed-tp does not use Ascend: {obstacles['npu']}.")
    obstacles["cuda"] = obstacle_to("cuda")
    if obstacles["cuda"] is None:
        return BACKENDS["cuda"]
    for device, obstacle in obstacles.items():
        if files := sorted(dev.glob(str(BACKENDS[device].device_files))):
            raise DeviceError(
                f"This machine has an accelerator ({files[0]}), but {obstacle}. "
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


def obstacle_to(device: str) -> str | None:
    """Why `device` cannot be used, or None if it can."""
    if device == "npu":
        return _npu_obstacle()
    if device == "cuda" and not torch.backends.cuda.is_built():
        return f"torch {torch.__version__} was built without CUDA"
    if device == "cuda" and not torch.cuda.is_available():
        return "torch finds no usable GPU (check the driver and CUDA_VISIBLE_DEVICES)"
    return None


def _npu_obstacle() -> str | None:
    if importlib.util.find_spec("torch_npu") is None:
        return "torch_npu is not installed (the extra `npu` brings it)"
    try:
        torch_npu = importlib.import_module("torch_npu")
    except Exception as error:  # A missing CANN raises ImportError, OSError or RuntimeError.
        return f"torch_npu does not load ({error}); {_NPU_ADVICE}"
    if not torch_npu.npu.is_available():
        return "torch_npu finds no usable NPU (check the driver and ASCEND_RT_VISIBLE_DEVICES)"
    return None
