"""Creates on the CPU the tensors that a script asks for on a GPU."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils import _device

from mindspeed_tp.backends.cpu.random import streams
from mindspeed_tp.backends.redirection import Redirection, wrap
from mindspeed_tp.backends.type_names import accepting_cuda_names

_FACTORIES = """arange as_tensor asarray empty empty_like empty_strided eye full full_like linspace
    logspace ones ones_like scalar_tensor sparse_coo_tensor tensor tril_indices triu_indices zeros
    zeros_like"""
_RANDOM_FACTORIES = "normal rand rand_like randint randint_like randn randn_like randperm"
_FACTORY_METHODS = "new_empty new_full new_ones new_tensor new_zeros"
_LEGACY_TYPES = "BFloat16 Bool Byte Char Double Float Half Int Long Short"


def _is_gpu(device: object) -> bool:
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
        if _is_gpu(kwargs.get("device")):
            kwargs["device"] = "cpu"
            if random and not torch.compiler.is_compiling():
                with streams.drawing_from(device=True):
                    return original(*args, **kwargs)
        return original(*args, **kwargs)

    return _stand_in(original, create)


def _mover(original: Callable, position: int = 1, keyword: str = "device") -> Callable:
    """Wraps a function that may take a device, at `position` or as `keyword`."""

    @functools.wraps(original)
    def move(*args: Any, **kwargs: Any) -> Any:
        if len(args) > position and _is_gpu(args[position]):
            args = (*args[:position], "cpu", *args[position + 1 :])
        elif _is_gpu(kwargs.get(keyword)):
            kwargs[keyword] = "cpu"
        return original(*args, **kwargs)

    return move


def _cuda(
    self: Tensor,
    device: object = None,
    non_blocking: bool = False,
    memory_format: torch.memory_format = torch.preserve_format,
) -> Tensor:
    return self.cpu(memory_format=memory_format)


def redirections() -> list[Redirection]:
    # `with torch.device(...)` caches the factories by identity. Cache the originals now.
    _device._device_constructors()

    return [
        *wrap(torch, _FACTORIES, _factory),
        *wrap(torch, _RANDOM_FACTORIES, functools.partial(_factory, random=True)),
        *wrap(torch, "load", functools.partial(_mover, keyword="map_location")),
        *wrap(Tensor, _FACTORY_METHODS, _factory),
        *wrap(Tensor, "to", _mover),
        # `TensorDict.to` calls this one.
        *wrap(torch._C._nn, "_parse_to", lambda parse: _stand_in(parse, _mover(parse, 0))),
        Redirection(Tensor, "type", accepting_cuda_names(Tensor.type, "torch.")),
        *wrap(torch.nn.Module, "to", _mover),
        *wrap(_device.DeviceContext, "__init__", _mover),
        Redirection(Tensor, "cuda", _cuda),
        # It must copy: offloading keeps `.cpu().pin_memory()`, and then frees the original.
        Redirection(Tensor, "pin_memory", lambda self, device=None: self.clone()),
        Redirection(Tensor, "record_stream", lambda self, stream: None),
        *(
            Redirection(torch.cuda, f"{kind}Tensor", getattr(torch, f"{kind}Tensor"))
            for kind in _LEGACY_TYPES.split()
        ),
    ]
