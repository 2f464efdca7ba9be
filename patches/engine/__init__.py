"""Declares, finds, applies and takes back patches. It knows no particular one."""

from mindspeed_tp_patches.engine.call import Call
from mindspeed_tp_patches.engine.registry import never_compiled, patch

__all__ = ["Call", "never_compiled", "patch"]
