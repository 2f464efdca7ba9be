"""How a backend says what to change in torch."""

from types import ModuleType
from typing import NamedTuple


class Redirection(NamedTuple):
    """Set `owner.name` to `replacement`."""

    owner: type | ModuleType
    name: str
    replacement: object
