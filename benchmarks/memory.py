"""Bytes held in tensors, now and at their peak."""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from mindspeed_tp.backends import current_backend


class LiveTensors(TorchDispatchMode):
    """Follows every storage that an operator returns. Scratch space inside kernels is not seen."""

    def __init__(self) -> None:
        super().__init__()
        self._sizes: dict[int, int] = {}
        self.peak = 0

    @property
    def current(self) -> int:
        return sum(self._sizes.copy().values())  # gloo's threads free tensors too

    def reset_peak(self) -> None:
        self.peak = self.current

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if any(kind.__name__ in ("DTensor", "AsyncCollectiveTensor") for kind in types):
            return NotImplemented  # It comes back as operators on local tensors.
        result = function(*args, **kwargs or {})
        for tensor in tree_leaves(result):
            if type(tensor) is torch.Tensor and not tensor.is_meta:
                storage = tensor.untyped_storage()
                if id(storage) not in self._sizes:
                    weakref.finalize(storage, self._sizes.pop, id(storage))
                self._sizes[id(storage)] = storage.nbytes()
        self.peak = max(self.peak, self.current)
        return result


class AllocatorStatistics:
    def __enter__(self) -> AllocatorStatistics:
        return self

    def __exit__(self, *exception: object) -> None: ...

    @property
    def current(self) -> int:
        return torch.cuda.memory_allocated()

    @property
    def peak(self) -> int:
        return torch.cuda.max_memory_allocated()

    def reset_peak(self) -> None:
        torch.cuda.reset_peak_memory_stats()


def memory_meter() -> LiveTensors | AllocatorStatistics:
    return LiveTensors() if current_backend().device == "cpu" else AllocatorStatistics()
