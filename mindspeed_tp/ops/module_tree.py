"""Looks for user code in all modules of a block. That runs in every pass, so it must be quick.

The loops make no Python call for each module, and each class is checked only once.
"""

from __future__ import annotations

import sys
from functools import lru_cache, partial
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

from torch.nn import Module, ModuleList
from torch.nn.modules import module as torch_module

from mindspeed_tp.ops.user_code import KNOWN_PACKAGES, is_foreign, is_user_code

_LIBRARIES = {*KNOWN_PACKAGES, "transformer_engine", "apex", *sys.stdlib_module_names}
_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
#: The Python modules whose hooks treat each token by itself, or look only at parameters.
_HARMLESS_HOOKS = ("mindspeed_tp", "megatron.core.distributed.")
#: The methods that count in any library's class, and even if they are no plain function.
_METHODS = {"forward", "__call__", "_forward_impl"}
#: The attributes under which a layer keeps a function from its config or its spec.
_FUNCTIONS = {"activation_func", "self_attn_bda", "cross_attn_bda", "mlp_bda"}


def parts_of(root: Module) -> list[Module]:
    """Returns all modules below `root`."""
    parts = [root]
    for part in parts:
        for child in part._modules.values():
            if child is not None:
                parts.append(child)
    return parts[1:]


def has_user_code(parts: list[Module]) -> bool:
    """Whether any of these modules has a hook, a class or a function from outside the libraries."""
    classes = {base for kind in set(map(type, parts)) for base in kind.__mro__}
    # torch's wrappers and hooks may recompute a part, outside this pass's forward context.
    containers = {type(part) for part in parts if part._modules} - {ModuleList}
    return (
        any(is_foreign(kind.__module__, _LIBRARIES) for kind in classes)
        or any(kind.__module__.startswith("torch") for kind in containers)
        or _has_hooks(parts)
        or _has_replaced_methods(parts, classes)
    )


def _has_hooks(parts: list[Module]) -> bool:
    hooks = [hook for name in _HOOKS for hook in vars(torch_module)[f"_global{name}"].values()]
    hooks += [hook for part in parts for name in _HOOKS for hook in vars(part)[name].values()]
    homes = {getattr(hook, "__globals__", {}).get("__name__", "") for hook in _functions(hooks)}
    return not all(home.startswith(_HARMLESS_HOOKS) for home in homes)


def _has_replaced_methods(parts: list[Module], classes: set[type]) -> bool:
    methods, names = [], _METHODS | _FUNCTIONS
    for kind in classes:
        is_megatrons = kind.__module__.startswith("megatron")
        for name, value in vars(kind).items():
            is_its_method = is_megatrons and name != "__init__" and type(value) is FunctionType
            if is_its_method or name in _METHODS:
                methods.append(value.__wrapped__ if hasattr(value, "cache_info") else value)
                names.add(name)
    methods += [vars(part)[name] for part in parts for name in vars(part).keys() & names]
    functions = [each for each in _functions(methods) if type(each) is not BuiltinFunctionType]
    return set(map(type, functions)) != {FunctionType} or any(map(_is_users, set(functions)))


def _functions(callables: list[Any]) -> list[Any]:
    inner = [each.func if type(each) is partial else each for each in callables]
    return [each.__func__ if type(each) is MethodType else each for each in inner]


@lru_cache(maxsize=4096)
def _is_users(function: FunctionType) -> bool:
    return is_user_code(function, _LIBRARIES)
