"""Values that hold for one forward pass, and again when a part of it is recomputed."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any, Generic, ParamSpec, TypeVar

T = TypeVar("T")
P = ParamSpec("P")

_pass_variables: list[PassVariable[Any]] = []


class ScopedVariable(Generic[T]):
    """A value that holds within a `with` block, and is None outside."""

    def __init__(self, name: str) -> None:
        self._variable: ContextVar[T | None] = ContextVar(name, default=None)

    def get(self) -> T | None:
        return self._variable.get()

    @contextmanager
    def set(self, value: T | None) -> Iterator[None]:
        token = self._variable.set(value)
        try:
            yield
        finally:
            self._variable.reset(token)


class PassVariable(ScopedVariable[T]):
    """A scoped variable that `bind_to_this_pass` carries into recomputation."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        _pass_variables.append(self)


def bind_to_this_pass(function: Callable[P, T]) -> Callable[P, T]:
    """`function`, seeing the present values whenever it runs: other passes may start meanwhile."""
    values = [(variable, variable.get()) for variable in _pass_variables]

    def bound(*args: P.args, **kwargs: P.kwargs) -> T:
        with ExitStack() as stack:
            for variable, value in values:
                stack.enter_context(variable.set(value))
            return function(*args, **kwargs)

    return bound
