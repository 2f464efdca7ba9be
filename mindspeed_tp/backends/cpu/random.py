"""Emulates the device's random generator with a second random stream on the CPU.

Megatron needs two separate streams. The host stream draws CPU-initialised weights and shuffles
data, on some ranks more than on others. The device stream draws dropout masks, which must sometimes
be equal across TP ranks. CPU kernels use only one generator, so we swap its state.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor

from mindspeed_tp.backends.redirection import Redirection, in_each, wrap


class _Streams:
    def __init__(self) -> None:
        self._inactive = torch.Generator()
        self._inactive.set_state(torch.default_generator.get_state())
        self._device_is_active = False

    @property
    def device(self) -> torch.Generator:
        return torch.default_generator if self._device_is_active else self._inactive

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
        """Wraps `function` so that its later calls draw the same random numbers as its first."""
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
        torch.default_generator.set_state(self._inactive.get_state())
        self._inactive.set_state(active)
        self._device_is_active = not self._device_is_active


streams = _Streams()


def _replaying_checkpoint(original: Callable[..., Any]) -> Callable[..., Any]:
    """Restores the device stream on recomputation, which torch does only for device inputs."""

    @functools.wraps(original)
    def checkpoint(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("preserve_rng_state", True):
            function = streams.replaying(function)
        return original(function, *args, **kwargs)

    return checkpoint


def redirections() -> list[Redirection]:
    def set_seed(seed: int) -> None:
        streams.device.manual_seed(int(seed))

    def set_state(new_state: Tensor, device: object = None) -> None:
        streams.device.set_state(new_state)

    # A separate function for each name: torch.compile rejects one object under two torch names.
    functions = {
        "get_rng_state": lambda device=None: streams.device.get_state(),
        "get_rng_state_all": lambda: [streams.device.get_state()],
        "set_rng_state": set_state,
        "set_rng_state_all": lambda new_states: set_state(next(iter(new_states))),
        "manual_seed": set_seed,
        "manual_seed_all": lambda seed: set_seed(seed),
        "initial_seed": lambda: streams.device.initial_seed(),
    }
    checkpoint = wrap(torch.utils.checkpoint, "checkpoint", _replaying_checkpoint)
    return checkpoint + in_each((torch.cuda, torch.cuda.random), functions)
