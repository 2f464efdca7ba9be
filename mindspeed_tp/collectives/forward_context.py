"""The forward context: what the outer calls of a forward pass tell the layers inside them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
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
    """The encoder of a model such as T5, and the split of the encoder's sequence."""

    block: Module
    sequence: Split


class ForwardContext(NamedTuple):
    """The state of the running forward pass. The defaults apply to layers outside any model."""

    model: Module | None = None
    #: The `History` of each group in this model's pass.
    histories: dict[ProcessGroup, Any] | None = None
    #: What `ops/pass_cache.py` keeps for this pass.
    cache: dict[tuple, Any] | None = None
    #: The length that a user has given to `sequence_length`, and the split that a model recorded.
    #: Only `collectives/sequence.py` sets these two.
    given_length: int | None = None
    sequence: Split | None = None
    #: In a block that has padded the sequence with spare rows: the split without them, and this
    #: rank's size in it. The router too sets that size.
    unpadded: Split | None = None
    own_tokens: int = 0
    encoder: Encoder | None = None
    #: In RoPE on Ascend: the model's angles, and the bounds by which Megatron packs them.
    rope_inputs: tuple[Tensor, ...] = ()
    #: In a mixture of experts: whether this rank's one row is padding.
    has_no_token: bool = False
    #: In the allgather dispatcher: how the tokens are split over its group.
    dispatched_tokens: Split | None = None
    #: In the router: the factors of its z-loss, in the log and in the gradient.
    z_loss_factors: tuple[Tensor | float, Tensor | float] | None = None
    #: In a model's loss: that model's vocabulary.
    vocabulary: FeatureSplit | None = None
    #: In a loss: whether the logits and the targets are already as stock's code expects them.
    logits_are_stocks: bool = False
    #: The module whose hook entered this context, and the context to restore after it.
    entered_by: tuple[Module, ForwardContext] | None = None


_OUTSIDE = ForwardContext()
_current = ContextVar("forward context", default=_OUTSIDE)
#: Returns the current context.
current: Callable[[], ForwardContext] = _current.get


def new_for(model: Module) -> ForwardContext:
    """Returns the context for a new pass of `model`. It inherits nothing from an enclosing pass."""
    outer = current()
    given_length = outer.given_length if outer.model is None else None
    return ForwardContext(model, histories={}, cache={}, given_length=given_length)


@contextmanager
def within(context: ForwardContext) -> Iterator[None]:
    token = _current.set(context)
    try:
        yield
    finally:
        _current.reset(token)


def changed(**fields: Any) -> AbstractContextManager[None]:
    return within(current()._replace(**fields))


def enter(module: Module, context: ForwardContext) -> None:
    """Makes `context` current until `leave`. A forward pre-hook of `module` calls it."""
    _current.set(context._replace(entered_by=(module, current())))


def leave(module: Module, *_: object) -> None:
    """Undoes `enter`, as a forward hook. torch calls it even if `enter` was never reached."""
    entered_by = current().entered_by
    if entered_by and entered_by[0] is module:
        _current.set(entered_by[1])


def bind_to_this_context(function: Callable[P, T]) -> Callable[P, T]:
    """Wraps `function` so that it sees the current context even when it runs later."""
    context = current()

    def bound(*args: P.args, **kwargs: P.kwargs) -> T:
        with within(context):
            return function(*args, **kwargs)

    return bound
