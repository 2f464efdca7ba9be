"""What every rank of a pool needs. The fork server imports it once for all of them."""

import os
import warnings

from mindspeed_tp import environment
from mindspeed_tp.backends.detection import detect

# The pool's owner has already said so if it fell back to the CPU.
os.environ[environment.DEVICE] = detect(warn=False).device

import mindspeed_tp.megatron_adaptor  # noqa: F401

with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # Megatron lists each optional package that is absent.
    import megatron.core  # noqa: F401
