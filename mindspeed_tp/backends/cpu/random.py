"""A second random stream, which plays the device's.

Megatron needs the two apart. The host stream draws CPU-initialised weights and shuffles data, on
some ranks more than on others. The device stream draws dropout masks, which tensor-parallel ranks
must sometimes share. CPU kernels know one generator only, so the streams take turns in it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import count
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor

from mindspeed_tp.backends.redirection import Redirection


class _Streams:
    def __init__(self) -> None:
        self._resting = torch.Generator()
        self._resting.set_state(torch.default_generator.get_state())
        self._device_is_active = False

    @property
    def device(self) -> torch.Generator:
        return torch.default_generator if self._device_is_active else self._resting

    @contextmanager
    def drawing_from(self, *, device: bool) -> Iterator[None]:
        if device == self._device_is_active:
            yield
            return
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def replaying(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """`function`, whose later calls draw from the device stream what its first call drew."""
        state, was_active, calls = self.device.get_state(), self._device_is_active, count()

        def replay(*args: Any, **kwargs: Any) -> Any:
            if next(calls) == 0:
                return function(*args, **kwargs)
            present = self.device.get_state()
            self.device.set_state(state)
            try:
                with self.drawing_from(device=was_active):
                    return function(*args, **kwargs)
            finally:
                self.device.set_state(present)

        return replay

    def _swap(self) -> None:
        active = torch.default_generator.get_state()
        torch.default_generator.set_state(self._resting.get_state())
        self._resting.set_state(active)
        self._device_is_active = not self._device_is_active


streams = _Streams()


def get_rng_state(device: object = None) -> Tensor:
    return streams.device.get_state()


def set_rng_state(new_state: Tensor, device: object = None) -> None:
    streams.device.set_state(new_state)


def get_rng_state_all() -> list[Tensor]:
    return [get_rng_state()]


def set_rng_state_all(new_states: Iterable[Tensor]) -> None:
    set_rng_state(next(iter(new_states)))


def manual_seed(seed: int) -> None:
    streams.device.manual_seed(int(seed))


def manual_seed_all(seed: int) -> None:
    manual_seed(seed)


def initial_seed() -> int:
    return streams.device.initial_seed()


def _replaying_checkpoint(original: Callable[..., Any]) -> Callable[..., Any]:
    """torch restores a device's generator only for inputs on a device."""

    @functools.wraps(original)
    def checkpoint(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("preserve_rng_state", True):
            function = streams.replaying(function)
        return original(function, *args, **kwargs)

    return checkpoint


def redirections() -> list[Redirection]:
    functions = (
        get_rng_state,
        set_rng_state,
        get_rng_state_all,
        set_rng_state_all,
        manual_seed,
        manual_seed_all,
        initial_seed,
    )
    checkpoint = _replaying_checkpoint(torch.utils.checkpoint.checkpoint)
    return [Redirection(torch.utils.checkpoint, "checkpoint", checkpoint)] + [
        Redirection(owner, function.__name__, function)
        for owner in (torch.cuda, torch.cuda.random)
        for function in functions
    ]
