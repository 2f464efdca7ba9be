"""Any tensors from any rank to any other, in one all-to-all that other work can hide."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from mindspeed_tp.collectives.double_backward import no_double_backward
from mindspeed_tp.collectives.transfers import Pending, all_to_all


class MessagePart(NamedTuple):
    """One tensor of a message: the other rank, and its shape."""

    peer: int
    shape: tuple[int, ...]


class Messages:
    """`send`, then other work, then `receive`. Autograd runs that backwards, with the same overlap.

    A rank that has nothing to send or receive must still join in the backward pass. So each step
    takes tensors that it only `follows` in the graph, and returns an empty one for the next.
    """

    def __init__(self, group: ProcessGroup, expected: Sequence[MessagePart]) -> None:
        self.group, self.incoming, self.outgoing = group, expected, list[MessagePart]()
        self._in_flight: Pending | None = None

    def send(self, tensors: Sequence[tuple[int, Tensor]], *follows: Tensor) -> Tensor:
        """Each tensor to its rank. They travel in the type of the first of `follows`."""
        self.outgoing = [MessagePart(peer, tensor.shape) for peer, tensor in tensors]
        return _Send.apply(self, *(tensor for _, tensor in tensors), *follows)

    def receive(self, sent: Tensor) -> tuple[Tensor, list[Tensor]]:
        link, *tensors = _Receive.apply(self, sent)
        return link, tensors

    def start(
        self,
        like: Tensor,
        tensors: Sequence[Tensor],
        to: Sequence[MessagePart],
        source: Sequence[MessagePart],
    ) -> None:
        sizes = self._sizes(to)
        buffer = like.new_empty(sum(sizes))
        for place, tensor in zip(_places(buffer, to), tensors, strict=True):
            place.copy_(tensor)
        self._in_flight = all_to_all(buffer, sizes, self._sizes(source), self.group)

    def finish(self, source: Sequence[MessagePart]) -> list[Tensor]:
        pending, self._in_flight = self._in_flight, None
        assert pending is not None
        return _places(pending.wait(), source)

    def _sizes(self, slots: Sequence[MessagePart]) -> list[int]:
        sizes = [0] * self.group.size()
        for peer, shape in slots:
            sizes[peer] += prod(shape)
        return sizes


def _places(buffer: Tensor, slots: Sequence[MessagePart]) -> list[Tensor]:
    """Views in the order of `slots`. In the buffer they lie rank by rank."""
    order = sorted(range(len(slots)), key=lambda index: slots[index].peer)
    pieces = buffer.split([prod(slots[index].shape) for index in order]) if slots else ()
    by_index = dict(zip(order, pieces, strict=True))
    return [by_index[index].view(slot.shape) for index, slot in enumerate(slots)]


class _Send(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, messages: Messages, *tensors: Tensor) -> Tensor:
        sent, follows = tensors[: len(messages.outgoing)], tensors[len(messages.outgoing) :]
        ctx.messages, ctx.follows = messages, len(follows)
        messages.start(follows[0], sent, messages.outgoing, messages.incoming)
        return follows[0].new_empty(0)

    @staticmethod
    @no_double_backward
    def backward(ctx: Any, _: object, link: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.messages.finish(ctx.messages.outgoing), *[None] * ctx.follows


class _Receive(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, messages: Messages, sent: Tensor) -> tuple[Tensor, ...]:
        ctx.messages = messages
        return sent.new_empty(0), *messages.finish(messages.incoming)

    @staticmethod
    @no_double_backward
    def backward(ctx: Any, _: object, link: Tensor, *gradients: Tensor) -> tuple[None, Tensor]:
        messages = ctx.messages
        messages.start(link, gradients, messages.incoming, messages.outgoing)
        return None, link
