"""Applies a test's own patch, as the adaptor applies those that `@patch` declares."""

from contextlib import contextmanager

from mindspeed_tp_patches.engine import registry
from mindspeed_tp_patches.engine.manager import PatchManager


@contextmanager
def patched(path, wrapper):
    """Without a `wrapper`, nothing is patched."""
    manager = PatchManager()
    manager.apply(registry.resolve([registry.Patch((path,), "", wrapper)] if wrapper else []))
    try:
        yield
    finally:
        manager.undo()
