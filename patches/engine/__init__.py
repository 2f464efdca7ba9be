"""The machinery that declares, finds, applies and undoes patches."""

from mindspeed_tp_patches.engine.call import Call
from mindspeed_tp_patches.engine.registry import never_compiled, patch

__all__ = ["Call", "never_compiled", "patch"]
