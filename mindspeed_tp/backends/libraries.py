"""Finds out which of NVIDIA's optional libraries are usable on this device."""

from __future__ import annotations

import importlib
from functools import cache

from mindspeed_tp.backends.detection import current_backend


def has_te() -> bool:
    """Whether Transformer Engine is usable. Its top package imports even if its kernels do not."""
    return current_backend().runs_transformer_engine and _imports("transformer_engine.pytorch")


def has(module: str) -> bool:
    """Whether another NVIDIA library, such as `apex`, is usable."""
    return current_backend().runs_nvidia_libraries and _imports(module)


@cache
def _imports(module: str) -> bool:
    try:
        importlib.import_module(module)
    except Exception:  # A missing shared library raises ImportError, OSError or RuntimeError.
        return False
    return True
