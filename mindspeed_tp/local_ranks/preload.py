"""Imports the adaptor and Megatron. The fork server does this once for all ranks of a pool."""

import os
import warnings

from mindspeed_tp import environment
from mindspeed_tp.backends.detection import detect

# The parent process has already warned if it fell back to the CPU.
os.environ[environment.DEVICE] = detect(warn=False).device

import mindspeed_tp.megatron_adaptor  # noqa: F401

with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # Megatron lists each optional package that is absent.
    import megatron.core  # noqa: F401
