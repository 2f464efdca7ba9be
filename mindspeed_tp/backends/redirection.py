"""Describes a change to an attribute of torch or Megatron, for the patch manager to apply."""

from collections.abc import Callable, Iterable, Mapping
from types import ModuleType
from typing import Any, NamedTuple


class Redirection(NamedTuple):
    owner: type | ModuleType
    name: str
    replacement: object


def wrap(owner: Any, names: str, wrapper: Callable[[Any], object]) -> list[Redirection]:
    """Redirects each of the space-separated `names` of `owner` to `wrapper(original)`."""
    return [Redirection(owner, name, wrapper(getattr(owner, name))) for name in names.split()]


def in_each(owners: Iterable[ModuleType], replacements: Mapping[str, object]) -> list[Redirection]:
    """Redirects the same names in each of the modules that export them."""
    return [Redirection(owner, name, new) for owner in owners for name, new in replacements.items()]
