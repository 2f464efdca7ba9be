"""Tensors that are asked for on a GPU are made on the CPU."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils import _device

from mindspeed_tp.backends.cpu.random import streams
from mindspeed_tp.backends.redirection import Redirection
from mindspeed_tp.backends.type_names import accepting_cuda_names

_FACTORIES = """arange as_tensor asarray empty empty_like empty_strided eye full full_like linspace
    logspace ones ones_like scalar_tensor sparse_coo_tensor tensor tril_indices triu_indices zeros
    zeros_like"""
_RANDOM_FACTORIES = "normal rand rand_like randint randint_like randn randn_like randperm"
_FACTORY_METHODS = "new_empty new_full new_ones new_tensor new_zeros"
_LEGACY_TYPES = "BFloat16 Bool Byte Char Double Float Half Int Long Short"


def names_gpu(device: object) -> bool:
    if isinstance(device, torch.device):
        return device.type == "cuda"
    if isinstance(device, str):
        return device == "cuda" or device.startswith("cuda:")
    return isinstance(device, int) and not isinstance(device, bool)


def _stand_in(original: Callable[..., Any], wrapper: Callable[..., Any]) -> Callable[..., Any]:
    functools.update_wrapper(wrapper, original)
    wrapper.__qualname__ = original.__name__  # lets pickle find it
    if operator := torch.jit._builtins._find_builtin(original):
        torch.jit._builtins._register_builtin(wrapper, operator)  # keeps TorchScript working
    return wrapper


def _factory(original: Callable[..., Tensor], *, random: bool = False) -> Callable[..., Tensor]:
    def create(*args: Any, **kwargs: Any) -> Tensor:
        kwargs.pop("pin_memory", None)
        if names_gpu(kwargs.get("device")):
            kwargs["device"] = "cpu"
            if random and not torch.compiler.is_compiling():
                with streams.drawing_from(device=True):
                    return original(*args, **kwargs)
        return original(*args, **kwargs)

    return _stand_in(original, create)


def _mover(original: Callable[..., Any]) -> Callable[..., Any]:
    """For a method whose first argument may be a device."""

    @functools.wraps(original)
    def move(self: Any, *args: Any, **kwargs: Any) -> Any:
        if args and names_gpu(args[0]):
            args = ("cpu", *args[1:])
        elif names_gpu(kwargs.get("device")):
            kwargs["device"] = "cpu"
        return original(self, *args, **kwargs)

    return move


def _parser(original: Callable[..., Any]) -> Callable[..., Any]:
    parse = _mover(lambda _, *args, **kwargs: original(*args, **kwargs))
    return _stand_in(original, lambda *args, **kwargs: parse(None, *args, **kwargs))


def _loader(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def load(f: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
        return original(f, "cpu" if names_gpu(map_location) else map_location, *args, **kwargs)

    return load


def _cuda(
    self: Tensor,
    device: object = None,
    non_blocking: bool = False,
    memory_format: torch.memory_format = torch.preserve_format,
) -> Tensor:
    return self.cpu(memory_format=memory_format)


def _pin_memory(self: Tensor, device: object = None) -> Tensor:
    return self


def _record_stream(self: Tensor, stream: object) -> None:
    """Nothing to record: all work is done by the time a call returns."""


def redirections() -> list[Redirection]:
    # `with torch.device(...)` knows the factories by identity. Have it list the real ones now.
    _device._device_constructors()

    def wrap(owner: Any, names: str, wrapper: Callable[..., Any]) -> list[Redirection]:
        return [Redirection(owner, name, wrapper(getattr(owner, name))) for name in names.split()]

    return [
        *wrap(torch, _FACTORIES, _factory),
        *wrap(torch, _RANDOM_FACTORIES, functools.partial(_factory, random=True)),
        *wrap(torch, "load", _loader),
        *wrap(Tensor, _FACTORY_METHODS, _factory),
        *wrap(Tensor, "to", _mover),
        *wrap(torch._C._nn, "_parse_to", _parser),  # for `TensorDict.to`
        Redirection(Tensor, "type", accepting_cuda_names(Tensor.type, "torch.")),
        *wrap(torch.nn.Module, "to", _mover),
        *wrap(_device.DeviceContext, "__init__", _mover),
        Redirection(Tensor, "cuda", _cuda),
        Redirection(Tensor, "pin_memory", _pin_memory),
        Redirection(Tensor, "record_stream", _record_stream),
        *(
            Redirection(torch.cuda, f"{kind}Tensor", getattr(torch, f"{kind}Tensor"))
            for kind in _LEGACY_TYPES.split()
        ),
    ]
