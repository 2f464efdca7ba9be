"""Lets `megatron.training` 0.16 start without Triton, which it imports for a single option.

We cannot depend on Triton: on Ascend it would overwrite triton-ascend, which has the same name.
"""

from __future__ import annotations

import sys
from importlib.util import find_spec
from types import ModuleType

from mindspeed_tp.errors import UnsupportedError
from mindspeed_tp_patches.engine import versions

_MODULE = "megatron.core.transformer.custom_layers.batch_invariant_kernels"


def enable_batch_invariant_mode() -> None:
    raise UnsupportedError("--batch-invariant-mode needs Triton. Install it, or drop the flag.")


def stand_in_if_absent() -> None:
    if versions.TRAINING_NEEDS_TRITON_FOR_ONE_OPTION.hold() and not find_spec("triton"):
        module = sys.modules.setdefault(_MODULE, ModuleType(_MODULE))
        vars(module)["enable_batch_invariant_mode"] = enable_batch_invariant_mode
