"""Describes a change to an attribute of torch or Megatron, for the patch manager to apply."""

from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple


class Redirection(NamedTuple):
    """Set `owner.name` to `replacement`."""

    owner: type | ModuleType
    name: str
    replacement: object


def wrap(owner: Any, names: str, wrapper: Callable[[Any], object]) -> list[Redirection]:
    """Redirects each of the space-separated `names` of `owner` to `wrapper(original)`."""
    return [Redirection(owner, name, wrapper(getattr(owner, name))) for name in names.split()]
