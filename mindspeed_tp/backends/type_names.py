"""Makes `Tensor.type()` accept and match CUDA's type names on another device, as Megatron needs."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

_CUDA = "torch.cuda."


def accepting_cuda_names(original: Callable[..., Any], prefix: str) -> Callable[..., Any]:
    """Wraps `Tensor.type`. The device's own type names start with `prefix`."""

    class TypeName(str):
        """A name like 'torch.FloatTensor' that also equals 'torch.cuda.FloatTensor'."""

        def __eq__(self, other: object) -> bool:
            return isinstance(other, str) and str(self) == other.replace(_CUDA, prefix)

        def __ne__(self, other: object) -> bool:
            return not self == other

        __hash__ = str.__hash__

        def __reduce__(self) -> tuple[type, tuple[str]]:
            return str, (str(self),)

    @functools.wraps(original)
    def type_(self: Tensor, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
        if dtype is None:
            return TypeName(original(self))
        if isinstance(dtype, str):
            dtype = dtype.replace(_CUDA, prefix)
        return original(self, dtype, *args, **kwargs)

    return type_
