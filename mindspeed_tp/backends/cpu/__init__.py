"""Runs scripts written for CUDA on the CPU.

Only the calls that name a device are redirected; operators run untouched. `torch.cuda.is_available`
stays false, so torch and other libraries take their own CPU paths.
"""

from mindspeed_tp.backends.cpu import distributed, random, runtime, tensors
from mindspeed_tp.backends.redirection import Redirection


def redirections() -> list[Redirection]:
    areas = tensors, runtime, random, distributed
    return [each for area in areas for each in area.redirections()]
