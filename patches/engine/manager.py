"""The patch manager, which sets attributes and can restore their original values."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterable, Iterator
from types import ModuleType
from typing import Any

from mindspeed_tp.backends.redirection import Redirection

_ABSENT = object()


def module_namespaces() -> Iterator[tuple[str, dict[str, Any]]]:
    for name, module in list(sys.modules.items()):
        if issubclass(type(module), ModuleType):
            # Plain attribute access would make a lazy module load.
            yield name, object.__getattribute__(module, "__dict__")


class PatchManager:
    def __init__(self) -> None:
        self._entries: list[tuple[Redirection, Any]] = []

    def __bool__(self) -> bool:
        return bool(self._entries)

    def apply(self, redirections: Iterable[Redirection]) -> None:
        entries = [(each, vars(each.owner).get(each.name, _ABSENT)) for each in list(redirections)]
        for (owner, name, replacement), _ in entries:
            setattr(owner, name, replacement)
        self._entries += entries
        # torch's own modules keep the functions that they imported from each other.
        _rebind(_function_swaps(entries), skip="torch")

    def undo(self) -> None:
        entries, self._entries = self._entries, []
        originals: dict[int, Any] = {}
        for old, new in _function_swaps(entries):  # `old` may itself be a replacement
            originals[id(new)] = new, originals.get(id(old), (None, old))[1]
        _rebind(list(originals.values()))
        for (owner, name, _), previous in reversed(entries):
            if previous is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, previous)


def _function_swaps(entries: list[tuple[Redirection, Any]]) -> list[tuple[Any, Any]]:
    return [
        (previous, replacement)
        for (owner, _, replacement), previous in entries
        if isinstance(owner, ModuleType) and inspect.isfunction(replacement)
        if previous is not _ABSENT
    ]


def _rebind(swaps: list[tuple[Any, Any]], skip: str | None = None) -> None:
    """Replaces each function in every module that has already run `from module import function`."""
    replacements = {id(old): new for old, new in swaps}
    for module, namespace in module_namespaces():
        if module.partition(".")[0] == skip:
            continue
        if not replacements.keys().isdisjoint(map(id, namespace.values())):
            for name, value in list(namespace.items()):
                namespace[name] = replacements.get(id(value), value)
