"""Detects hooks, subclasses and patches from user code, which a fast path must not skip."""

from __future__ import annotations

from collections.abc import Iterator
from types import FunctionType, MethodType

from torch.nn import Module
from torch.nn.modules import module as torch_module

_KNOWN_PACKAGES = ("megatron", "mindspeed_tp", "mindspeed_tp_patches", "torch")


def is_user_code(function: object) -> bool:
    """Whether `function`, or one that it wraps, is from outside Megatron, torch and this plugin."""
    while function is not None:
        if type(function) is MethodType:
            function = function.__func__
        if type(function) is not FunctionType:
            return True
        # Not `__module__`, which a wrapper copies from what it wraps.
        home = function.__globals__.get("__name__", "")
        if home.partition(".")[0] not in _KNOWN_PACKAGES or home.startswith("megatron.bridge"):
            return True
        function = getattr(function, "__wrapped__", None)
    return False


def runs_user_code(module: Module, built_as: type[Module]) -> bool:
    """Whether calling `module` runs user code: a hook, a subclass or a replaced `forward`."""
    before = *module._forward_pre_hooks.values(), *torch_module._global_forward_pre_hooks.values()
    functions = module.forward, built_as.__call__, *before, *_hooks_after(module)
    return type(module) is not built_as or any(map(is_user_code, functions))


def output_is_private(module: Module, built_as: type[Module]) -> bool:
    """Whether no user code and no hook sees the module's output or its gradient."""
    return not runs_user_code(module, built_as) and not any(_hooks_after(module))


def _hooks_after(module: Module) -> Iterator[object]:
    for hooks in (
        module._forward_hooks,
        module._backward_hooks,
        module._backward_pre_hooks,
        torch_module._global_forward_hooks,
        torch_module._global_backward_hooks,
        torch_module._global_backward_pre_hooks,
    ):
        yield from hooks.values()
