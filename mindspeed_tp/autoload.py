"""Loads the adaptor when a process first imports torch or Megatron, and otherwise does nothing.

Under `mindspeed-tp run`, Python imports this at start-up through mindspeed_tp_autoload.pth. A
`sitecustomize` would hide the user's own, and be lost when a script resets PYTHONPATH.
"""

from __future__ import annotations

import os
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_LAUNCHERS = {"torchrun", "torch.distributed.run", "torch.distributed.launch"}
#: These import TE or MindSpeed before Megatron, so `frameworks/without_te.py` must be in place.
_ASK_FOR_TE_FIRST = {"swift", "mcore_bridge"}


class _Watcher:
    """An import hook for torch and Megatron. wrapt has one, but importing wrapt slows start-up."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name == "megatron" or (name in _ASK_FOR_TE_FIRST and not _has_gpu()):
            self._load_adaptor()
        if name != "torch":
            return None
        others = (finder for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, (finder.find_spec(name, None) for finder in others)), None)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_then_load(module: ModuleType) -> None:
                execute(module)
                if _in_launcher():
                    _make_elastic()
                elif not (_has_gpu() or _importing_own_modules()):
                    self._load_adaptor()

            spec.loader.exec_module = execute_then_load  # type: ignore[method-assign]
        return spec

    def _load_adaptor(self) -> None:
        if self in sys.meta_path:
            # A new list, because an import in progress is walking the old one.
            sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
            import mindspeed_tp.megatron_adaptor  # noqa: F401


def _in_launcher() -> bool:
    """Whether this process is torchrun's agent, which imports torch but trains nothing."""
    return any(os.path.basename(word) in _LAUNCHERS for word in sys.orig_argv[1:4])


def _make_elastic() -> None:
    """Under `run --elastic`, replaces the function with which torchrun starts its agent."""
    if "MINDSPEED_TP_ELASTIC" in os.environ:
        import wrapt

        def replace(api: Any) -> None:
            launch_agent = api.launch_agent

            def launch(*arguments: Any, **options: Any) -> Any:
                from mindspeed_tp.cli.elastic import launcher

                return launcher.launch(api, launch_agent, *arguments, **options)

            api.launch_agent = launch

        wrapt.register_post_import_hook(replace, "torch.distributed.launcher.api")


def _has_gpu() -> bool:
    """Whether there is a GPU. Asking torch would freeze CUDA_VISIBLE_DEVICES too early."""
    return os.path.exists("/dev/nvidiactl") and os.environ.get("MINDSPEED_TP_DEVICE") != "cpu"


def _importing_own_modules() -> bool:
    """Whether one of our modules is half imported, so that the adaptor must wait for Megatron."""
    return any(
        name.startswith("mindspeed_tp") and getattr(module.__spec__, "_initializing", False)
        for name, module in list(sys.modules.items())
    )


sys.meta_path.insert(0, _Watcher())
