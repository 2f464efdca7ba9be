"""Removes `torch.compile`, which needs Triton or a C++ compiler, from Megatron's fusions."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from types import FunctionType, ModuleType

from megatron.core import jit

from mindspeed_tp.backends.redirection import Redirection
from mindspeed_tp_patches.engine.manager import module_namespaces


def eager_functions() -> list[Redirection]:
    redirections = [Redirection(jit, "jit_fuser", lambda function: function)]
    for owner in _megatron_modules_and_classes():
        for name, value in vars(owner).items():
            static = type(value) is staticmethod
            function = value.__func__ if static else value
            if type(function) is FunctionType and "_torchdynamo_orig_callable" in vars(function):
                eager = vars(function)["_torchdynamo_orig_callable"]
                replacement = staticmethod(eager) if static else eager
                redirections.append(Redirection(owner, name, replacement))
    return redirections


def _megatron_modules_and_classes() -> Iterator[type | ModuleType]:
    for name, namespace in module_namespaces():
        if name.startswith("megatron."):
            yield sys.modules[name]
            for value in list(namespace.values()):
                if issubclass(type(value), type) and value.__module__ == name:
                    yield value
