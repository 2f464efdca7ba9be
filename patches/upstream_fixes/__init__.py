"""Fixes for bugs in stock Megatron, which affect even shards too. Each links to its bug."""

from collections.abc import Callable
from typing import TypeVar

Function = TypeVar("Function", bound=Callable)

#: The fixes that are called by another folder's patch, each with the link to its bug.
HELPERS: dict[Callable, str] = {}


def permalink(path: str, line: int, version: str = "0.16.1") -> str:
    """Returns the GitHub link to a line of `megatron/<path>` in a release of Megatron."""
    return f"https://github.com/NVIDIA/Megatron-LM/blob/core_v{version}/megatron/{path}#L{line}"


def fixes(upstream: str) -> Callable[[Function], Function]:
    """Declares which bug a helper fixes. A patch gives that link as `@patch(upstream=...)`."""

    def declare(helper: Function) -> Function:
        HELPERS[helper] = upstream
        return helper

    return declare
