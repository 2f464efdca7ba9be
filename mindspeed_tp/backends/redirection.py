"""How a backend says what to change in torch."""

from typing import Any, NamedTuple


class Redirection(NamedTuple):
    """Set `owner.name` to `replacement`."""

    owner: Any
    name: str
    replacement: Any
