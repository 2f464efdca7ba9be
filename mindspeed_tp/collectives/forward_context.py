"""The forward context: what an outer call of a forward pass has to tell the calls inside it."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, ParamSpec, TypeVar

from torch import Tensor
from torch.distributed import ProcessGroup
from torch.nn import Module

from mindspeed_tp.layout import Split
from mindspeed_tp.layout.split_registry import FeatureSplit

T = TypeVar("T")
P = ParamSpec("P")


class Encoder(NamedTuple):
    """The encoder of a model that has two sequences, and the split of its own."""

    block: Module
    sequence: Split


class ForwardContext(NamedTuple):
    """The defaults hold for layers that are called directly, outside any model."""

    model: Module | None = None
    #: The `History` of each group in this model's pass.
    histories: dict[ProcessGroup, Any] | None = None
    #: What was read from each mask on a device, so that it costs one host sync and not one a layer.
    masks: dict[Hashable, tuple[object, Any]] | None = None
    #: The length that a user has given to `sequence_length`, or else the split that is recorded.
    #: Only `collectives/sequence.py` sets these two.
    given_length: int | None = None
    sequence: Split | None = None
    encoder: Encoder | None = None
    #: In the allgather dispatcher: how the tokens of all ranks of its group are split.
    dispatched_tokens: Split | None = None
    #: In the router: the factors of its z-loss, in the log and in the gradient.
    z_loss_factors: tuple[Tensor | float, Tensor | float] | None = None
    #: In a model's loss: that model's vocabulary.
    vocabulary: FeatureSplit | None = None
    #: In a loss: the logits and the targets need nothing more to suit stock's code.
    logits_are_stocks: bool = False
    #: The module whose hook entered this context, and the context that it found.
    entered_by: tuple[Module, ForwardContext] | None = None


_OUTSIDE = ForwardContext()
_state = ContextVar("forward context", default=_OUTSIDE)


def current() -> ForwardContext:
    return _state.get()


def new_for(model: Module) -> ForwardContext:
    """Starts a model's pass. It takes nothing over from a pass around it."""
    around = current()
    given_length = around.given_length if around.model is None else None
    return ForwardContext(model, histories={}, masks={}, given_length=given_length)


@contextmanager
def within(state: ForwardContext) -> Iterator[None]:
    token = _state.set(state)
    try:
        yield
    finally:
        _state.reset(token)


def changed(**fields: Any) -> AbstractContextManager[None]:
    return within(current()._replace(**fields))


def enter(module: Module, state: ForwardContext) -> None:
    """For a forward pre-hook of `module`, where no `with` can span the call."""
    _state.set(state._replace(entered_by=(module, current())))


def leave(module: Module, *_: object) -> None:
    """The forward hook that goes with `enter`. torch calls it even if that was never reached."""
    entered_by = current().entered_by
    if entered_by and entered_by[0] is module:
        _state.set(entered_by[1])


def bind_to_this_context(function: Callable[P, T]) -> Callable[P, T]:
    """`function`, seeing the present state whenever it runs: other passes may start meanwhile."""
    state = current()

    def bound(*args: P.args, **kwargs: P.kwargs) -> T:
        with within(state):
            return function(*args, **kwargs)

    return bound
