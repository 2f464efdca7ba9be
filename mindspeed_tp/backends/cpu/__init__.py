"""Runs scripts written for CUDA on the CPU.

Only the calls that name a device are redirected; operators run untouched. `torch.cuda.is_available`
stays false, so torch and other libraries take their own CPU paths.
"""

from mindspeed_tp.backends.cpu import distributed, random, runtime, tensors
from mindspeed_tp.backends.redirection import Redirection


def redirections() -> list[Redirection]:
    return [
        part for area in (tensors, runtime, random, distributed) for part in area.redirections()
    ]
