"""Detects hooks, subclasses and patches from user code, which a fast path must not skip."""

from __future__ import annotations

from collections.abc import Container, Iterator
from types import FunctionType, MethodType

from torch.nn import Module
from torch.nn.modules import module as torch_module

KNOWN_PACKAGES = ("megatron", "mindspeed_tp", "mindspeed_tp_patches", "torch")


def is_user_code(function: object, known: Container[str] = KNOWN_PACKAGES) -> bool:
    """Whether `function`, or one that it wraps, is from outside Megatron, torch and this plugin."""
    while function is not None:
        if type(function) is MethodType:
            function = function.__func__
        if type(function) is not FunctionType:
            return True
        # Not `__module__`, which a wrapper copies from what it wraps.
        if is_foreign(function.__globals__.get("__name__", ""), known):
            return True
        function = getattr(function, "__wrapped__", None)
    return False


def is_foreign(module: str, known: Container[str]) -> bool:
    """Whether the Python module of this name lies outside the `known` packages."""
    return module.partition(".")[0] not in known or module.startswith("megatron.bridge")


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
