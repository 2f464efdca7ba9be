"""Sends any tensors between any ranks, in one all-to-all that can overlap with compute."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from mindspeed_tp.collectives.double_backward import no_double_backward
from mindspeed_tp.collectives.transfers import Pending, all_to_all

#: Describes one tensor of a message: the rank that it goes to or comes from, and its shape.
Part = tuple[int, tuple[int, ...]]


class Messages:
    """A differentiable all-to-all: call `send`, do other work, then call `receive`.

    A rank with nothing to send or receive must still join the backward pass. So each call returns
    an empty link tensor, and the next one takes it, which keeps all of them in the autograd graph.
    """

    def __init__(self, group: ProcessGroup, expected: Sequence[Part]) -> None:
        self.group, self.incoming, self.outgoing = group, expected, list[Part]()
        self._in_flight: Pending | None = None

    def send(self, tensors: Sequence[tuple[int, Tensor]], *follows: Tensor) -> Tensor:
        """Starts to send each `(rank, tensor)`, in the dtype of `follows[0]`. Returns the link.

        `follows` are not sent. They only place this call after them in the autograd graph.
        """
        self.outgoing = [(peer, tensor.shape) for peer, tensor in tensors]
        return _Send.apply(self, *(tensor for _, tensor in tensors), *follows)

    def receive(self, sent: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Takes the link from `send` and waits. Returns a new link and the expected tensors."""
        link, *tensors = _Receive.apply(self, sent)
        return link, tensors

    def start(
        self, like: Tensor, tensors: Sequence[Tensor], to: Sequence[Part], source: Sequence[Part]
    ) -> None:
        sizes = self._sizes(to)
        buffer = like.new_empty(sum(sizes))
        for view, tensor in zip(_views(buffer, to), tensors, strict=True):
            view.copy_(tensor)
        self._in_flight = all_to_all(buffer, sizes, self._sizes(source), self.group)

    def finish(self, source: Sequence[Part]) -> list[Tensor]:
        pending, self._in_flight = self._in_flight, None
        assert pending is not None
        return _views(pending.wait(), source)

    def _sizes(self, parts: Sequence[Part]) -> list[int]:
        sizes = [0] * self.group.size()
        for peer, shape in parts:
            sizes[peer] += prod(shape)
        return sizes


def _views(buffer: Tensor, parts: Sequence[Part]) -> list[Tensor]:
    """Returns a view of `buffer` for each of `parts`. The buffer itself is ordered by rank."""
    order = sorted(range(len(parts)), key=lambda index: parts[index][0])
    pieces = buffer.split([prod(parts[index][1]) for index in order]) if parts else ()
    by_index = dict(zip(order, pieces, strict=True))
    return [by_index[index].view(shape) for index, (_, shape) in enumerate(parts)]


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
