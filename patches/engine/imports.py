"""Changes what the `import` statements of chosen modules find. No other module sees the change."""

from __future__ import annotations

import builtins
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType, SimpleNamespace
from typing import Any

#: By the name of an imported module, the attributes that it seems to have. It need not exist.
Overrides = Mapping[str, Mapping[str, object]]


@dataclass
class Finder:
    """An entry of `sys.meta_path`. It gives the modules of `packages` their own `__import__`."""

    packages: tuple[str, ...]
    overrides_for: Callable[[str], Overrides]

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        is_chosen = any(f"{name}.".startswith(f"{package}.") for package in self.packages)
        if not (is_chosen and (overrides := self.overrides_for(name))):
            return None
        spec = PathFinder.find_spec(name, path)
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _Loader(name, spec.loader.path)
            spec.loader.overrides = overrides
        return spec

    def install(self) -> None:
        """Goes behind the hooks that wrap a loader, such as wrapt's, so that they wrap ours."""
        at = sys.meta_path.index(PathFinder)
        # A new list, because an import in progress may be walking the old one.
        sys.meta_path = [*sys.meta_path[:at], self, *sys.meta_path[at:]]

    def uninstall(self) -> None:
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]


class _Loader(SourceFileLoader):
    overrides: Overrides

    def exec_module(self, module: ModuleType) -> None:
        own_import = partial(_import, self.overrides)
        vars(module)["__builtins__"] = vars(builtins) | {"__import__": own_import}
        super().exec_module(module)


def _import(
    overrides: Overrides,
    name: str,
    globals: Any = None,
    locals: Any = None,
    fromlist: Sequence[str] = (),
    level: int = 0,
) -> object:
    if not fromlist and name.partition(".")[0] in overrides:  # `import a.b` binds `a`.
        name = name.partition(".")[0]
    if level or name not in overrides:
        return builtins.__import__(name, globals, locals, fromlist, level)
    real = {}
    if not overrides[name].keys() >= set(fromlist or ()):
        real = vars(builtins.__import__(name, globals, locals, fromlist, level))
    return SimpleNamespace(**real | dict(overrides[name]))
