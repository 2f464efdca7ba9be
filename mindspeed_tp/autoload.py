"""Loads the adaptor once a process imports torch or Megatron, and costs the others nothing.

Python imports this at start-up, through mindspeed_tp_autoload.pth, under `mindspeed-tp run`.
Unlike a `sitecustomize`, that hides nothing and survives a script that resets PYTHONPATH.
"""

from __future__ import annotations

import os
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

_LAUNCHERS = {"torchrun", "torch.distributed.run", "torch.distributed.launch"}


class _Watcher:
    """A finder that only watches; wrapt's would take longer to import than Python to start."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name == "megatron":
            self._load_adaptor()
        if name != "torch":
            return None
        others = (finder for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, (finder.find_spec(name, None) for finder in others)), None)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_then_load(module: ModuleType) -> None:
                execute(module)
                if not (_in_launcher() or _has_gpu() or _importing_own_modules()):
                    self._load_adaptor()

            spec.loader.exec_module = execute_then_load  # type: ignore[method-assign]
        return spec

    def _load_adaptor(self) -> None:
        if self in sys.meta_path:
            # A new list, because an import in progress is walking the old one.
            sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
            import mindspeed_tp.megatron_adaptor  # noqa: F401


def _in_launcher() -> bool:
    """torchrun's agent imports torch, but trains nothing."""
    return any(os.path.basename(word) in _LAUNCHERS for word in sys.orig_argv[1:4])


def _has_gpu() -> bool:
    """Nothing is redirected then, and detection would fix CUDA_VISIBLE_DEVICES too early."""
    return os.path.exists("/dev/nvidiactl") and os.environ.get("MINDSPEED_TP_DEVICE") != "cpu"


def _importing_own_modules() -> bool:
    """The adaptor would find them half built, so it waits for Megatron's import."""
    return any(
        name.startswith("mindspeed_tp") and getattr(module.__spec__, "_initializing", False)
        for name, module in list(sys.modules.items())
    )


sys.meta_path.insert(0, _Watcher())
