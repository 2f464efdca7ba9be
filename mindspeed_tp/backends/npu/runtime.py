"""Redirects the parts of `torch.cuda` and `Tensor` that `transfer_to_npu` misses."""

from __future__ import annotations

import functools
import importlib
import inspect
import os
from collections.abc import Callable
from typing import Any

import torch
import wrapt
from torch import Tensor

from mindspeed_tp.backends.redirection import Redirection, wrap
from mindspeed_tp.backends.type_names import accepting_cuda_names


def _on_npu(value: Any) -> Any:
    if isinstance(value, (str, torch.device)) and str(value).partition(":")[0] == "cuda":
        return torch.device(str(value).replace("cuda", "npu"))
    return value


def _taking_cuda_devices(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        return original(*map(_on_npu, args), **{k: _on_npu(v) for k, v in kwargs.items()})

    return call


def _keeping_paths(original: Callable[..., Any]) -> Callable[..., Any]:
    """Passes arguments by name: `transfer_to_npu` rewrites "cuda" even in a positional path."""
    names = list(inspect.signature(original).parameters)

    @functools.wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        return original(**dict(zip(names[: len(args)], args, strict=True)), **kwargs)

    return call


def redirections() -> list[Redirection]:
    cuda, npu = torch.cuda, importlib.import_module("torch_npu").npu

    def get_device_capability(device: object = None) -> tuple[int, int]:
        """Returns (0, 0), for which no CUDA kernel is chosen, unless the user has set another."""
        is_set = os.environ.get("TORCH_NPU_DEVICE_CAPABILITY")
        return (is_set and npu.get_device_capability()) or (0, 0)

    def get_device_properties(device: object = None) -> Any:
        class Properties(wrapt.ObjectProxy):
            major, minor = get_device_capability()

        return Properties(npu.get_device_properties(_on_npu(device)))

    def device_memory_used(device: object = None) -> int:
        free, total = npu.mem_get_info(_on_npu(device))
        return total - free

    own = (get_device_capability, get_device_properties, device_memory_used)
    counter, npu_extension = "_storage_Use_Count", importlib.import_module("torch_npu._C")
    lacking = (
        [counter] if hasattr(npu_extension, counter) and not hasattr(torch._C, counter) else []
    )
    return [
        *(Redirection(torch._C, name, getattr(npu_extension, name)) for name in lacking),
        *(Redirection(cuda, function.__name__, function) for function in own),
        Redirection(cuda, "_lazy_init", npu._lazy_init),
        Redirection(cuda, "_lazy_call", lambda callback, **_: npu._lazy_call(callback)),
        *(
            Redirection(cuda.nvtx, name, _marker(npu.mstx, name))
            for name in ("mark", "range_push", "range_pop")
        ),
        *wrap(torch, "load", _keeping_paths),
        *wrap(torch.distributed, "init_process_group", _keeping_paths),
        Redirection(Tensor, "type", accepting_cuda_names(Tensor.type, "torch.npu.")),
        *wrap(Tensor, "cuda", _taking_cuda_devices),
        *wrap(torch.nn.Module, "cuda", _taking_cuda_devices),
        *wrap(torch, "asarray", _taking_cuda_devices),
    ]


def _marker(mstx: Any, name: str) -> Callable[..., Any]:
    """Maps an NVTX function to Ascend's profiler. Older torch_npu has no nested ranges."""
    function = getattr(mstx, name, lambda *_: None)
    return lambda msg=None: function() if msg is None else function(msg)
