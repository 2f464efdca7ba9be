"""What each kind of device can do. Other folders check these fields, not the device's name."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Backend:
    device: str
    collectives: str
    #: The glob of the files in /dev that show such hardware is present, usable or not.
    device_files: str | None
    #: The variable that lists the devices which a process may use. The CPU stands in for CUDA.
    visible_devices: str = "CUDA_VISIBLE_DEVICES"
    #: Whether it runs Apex, Triton and NVIDIA's tools.
    runs_nvidia_libraries: bool = False
    runs_transformer_engine: bool = False
    #: Whether a check can fail on the device, so that it needs no host sync.
    asserts_on_device: bool = False
    sends_empty_tensors: bool = True
    #: Whether several ranks can use one device.
    can_be_shared: bool = True
    #: Whether the device has an RMSNorm kernel that torch's own norm does not use.
    has_own_rms_norm: bool = False
    #: How many elements a chunked computation handles at once. On a CPU they fit the cache.
    chunk: int = 1 << 26

    @property
    def is_host(self) -> bool:
        return self.device == "cpu"


# Ascend comes first, because `transfer_to_npu` makes torch.cuda report the NPU.
BACKENDS = {
    "npu": Backend(
        "npu",
        "hccl",
        "davinci[0-9]*",
        visible_devices="ASCEND_RT_VISIBLE_DEVICES",
        sends_empty_tensors=False,
        can_be_shared=False,
        has_own_rms_norm=True,
    ),
    "cuda": Backend(
        "cuda",
        "nccl",
        "nvidia[0-9]*",
        runs_nvidia_libraries=True,
        runs_transformer_engine=True,
        asserts_on_device=True,
    ),
    "cpu": Backend("cpu", "gloo", None, chunk=1 << 17),
}


def backend_of(tensor: Tensor) -> Backend:
    """Returns the backend of a tensor's device, which in any job may be the CPU."""
    return BACKENDS.get(tensor.device.type, BACKENDS["cpu"])
