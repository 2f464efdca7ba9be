"""A patched function and a call of it. Arguments go by name, as positions differ by version."""

from __future__ import annotations

import ast
import inspect
import pkgutil
import textwrap
from collections.abc import Callable
from types import ModuleType
from typing import Any

from mindspeed_tp.ops.user_code import is_user_code


class Target:
    """A function to be patched, with the positions and defaults of its arguments."""

    def __init__(self, path: str) -> None:
        """`path` is `module:function` or `module:Class.method`."""
        module, _, attribute = path.partition(":")
        holder, _, name = attribute.rpartition(".")
        owner: type | ModuleType = pkgutil.resolve_name(f"{module}:{holder}")
        self.path, self.owner, self.name = path, owner, name
        self.original: Callable[..., Any] = getattr(owner, name)
        self.is_static = isinstance(inspect.getattr_static(owner, name, None), staticmethod)
        self.is_method = isinstance(owner, type) and not self.is_static
        self.is_inherited = name not in vars(owner)
        parameters = _signature(owner, name).parameters.values()
        self.positions = {
            each.name: position
            for position, each in enumerate(parameters)
            if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)
        }
        self.defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
        self.names = [p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        self.takes_any_keyword = any(each.kind is each.VAR_KEYWORD for each in parameters)


class Call:
    """One call of a patched function. `call(name=value)` runs the original with that change."""

    def __init__(self, target: Target, args: tuple, kwargs: dict[str, Any]) -> None:
        self.target, self.original, self.args, self.kwargs = target, target.original, args, kwargs

    def __call__(self, **changes: Any) -> Any:
        changed = self.with_changes(**changes) if changes else self
        return self.original(*changed.args, **changed.kwargs)

    def with_changes(self, **changes: Any) -> Call:
        args, kwargs = list(self.args), dict(self.kwargs)
        for name, value in changes.items():
            position = self.target.positions.get(name, len(args))
            if position < len(args):
                args[position] = value
            else:
                kwargs[name] = value
        return Call(self.target, tuple(args), kwargs)

    def argument(self, name: str, if_absent: object = inspect.Parameter.empty) -> Any:
        """Returns the argument `name`, or `if_absent` if this Megatron version does not have it."""
        position = self.target.positions.get(name, len(self.args))
        if position < len(self.args):
            return self.args[position]
        value = self.kwargs.get(name, self.target.defaults.get(name, if_absent))
        if value is inspect.Parameter.empty:
            raise TypeError(f"{self.target.name}() is missing its argument {name!r}")
        return value


def _signature(owner: type | ModuleType, name: str) -> inspect.Signature:
    """Returns the signature in Megatron's source: a user's earlier patch may take just `*args`."""
    function = getattr(owner, name)
    if is_user_code(inspect.unwrap(function)):
        for home in getattr(owner, "__mro__", [owner]):
            module = inspect.getmodule(home)
            if module and module.__name__.startswith("megatron."):
                tree: Any = ast.parse(textwrap.dedent(inspect.getsource(home)))
                for node in tree.body if home is module else tree.body[0].body:
                    if isinstance(node, ast.FunctionDef) and node.name == name:
                        scope = dict(vars(module))
                        exec(f"def stub({ast.unparse(node.args)}): ...", scope)
                        return inspect.signature(scope["stub"])
    return inspect.signature(function)
