"""Runs scripts written for CUDA on Ascend.

Checked against the real torch_npu without hardware; it has never run on an NPU.
"""

import importlib
import warnings

from mindspeed_tp.backends.npu import distributed, runtime
from mindspeed_tp.backends.redirection import Redirection


def redirections() -> list[Redirection]:
    """Imports `transfer_to_npu`, which cannot be undone, and returns the redirections it lacks."""
    with warnings.catch_warnings():  # It would replace the process's warning filters.
        importlib.import_module("torch_npu.contrib.transfer_to_npu")
    return runtime.redirections() + distributed.redirections()
