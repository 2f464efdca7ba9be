"""The state of the forward pass in flight: all that one call has to tell the calls inside it."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, MutableMapping, MutableSet
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, ParamSpec, TypeVar
from weakref import WeakKeyDictionary, WeakSet

from torch import Tensor
from torch.distributed import ProcessGroup
from torch.nn import Module

from mindspeed_tp.layout import Split
from mindspeed_tp.layout.cuts import Cut

T = TypeVar("T")
P = ParamSpec("P")


class Seen(NamedTuple):
    """What the tensor-parallel groups have carried. Only there need a gather ask for sizes."""

    uneven_rows: MutableSet[ProcessGroup]
    uneven_features: MutableSet[ProcessGroup]
    #: The rows that a column layer has just gathered, which the next row layer returns.
    rows_brought: MutableMapping[ProcessGroup, Split]


#: A user's own call may be given a tensor of any earlier pass, so it goes by all that was seen.
SEEN_IN_THIS_PROCESS = Seen(WeakSet(), WeakSet(), WeakKeyDictionary())


class Encoder(NamedTuple):
    block: Module
    sequence: Split


class ForwardContext(NamedTuple):
    """The defaults hold for layers that are called directly, outside any model."""

    model: Module | None = None
    seen: Seen = SEEN_IN_THIS_PROCESS
    #: Each way in which rows were cut or gathered in the model's pass so far.
    cuts: set[tuple[ProcessGroup, Split]] | None = None
    #: What was read from each mask on a device, so that it costs one host sync and not one a layer.
    masks: dict[Hashable, tuple[object, Any]] | None = None

    #: How the sequence is split under sequence parallelism.
    sequence: Split | None = None
    #: In its place, the length that a user gave to `sequence_length`.
    given_length: int | None = None
    #: The other sequence of a model that has two.
    encoder: Encoder | None = None

    #: In the allgather dispatcher: how the tokens of all ranks of its group are split.
    dispatched_tokens: Split | None = None
    #: In the router: the factors of its z-loss, in the log and in the gradient.
    z_loss_factors: tuple[Tensor | float, Tensor | float] | None = None
    #: In a model's loss: that model's vocabulary.
    vocabulary: Cut | None = None
    #: In a loss: the logits and the targets need nothing more to suit stock's code.
    logits_are_stocks: bool = False

    #: The module whose hook entered this state, and the state that it found.
    entered_by: tuple[Module, ForwardContext] | None = None


_OUTSIDE = ForwardContext()
_state = ContextVar("forward pass", default=_OUTSIDE)


def current() -> ForwardContext:
    return _state.get()


def new_for(model: Module) -> ForwardContext:
    """It takes nothing over from a pass around it, not even from one of the same model."""
    around, seen = current(), Seen(set(), set(), {})
    given_length = around.given_length if around.model is None else None
    return ForwardContext(model, seen, cuts=set(), masks={}, given_length=given_length)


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
