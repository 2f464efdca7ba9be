"""Caches what all layers of a forward pass would otherwise work out again, such as from a mask."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import TypeVar
from weakref import ref

from torch import Tensor

from mindspeed_tp.collectives import forward_context

T = TypeVar("T")


def cached_for(sources: Sequence[Tensor], how: Hashable, read: Callable[[], T]) -> T:
    """Returns `read()`, cached under `how` for this pass until a source is edited or freed."""
    cache = forward_context.current().cache
    if cache is None:
        return read()
    key: list[Hashable] = [how]
    for source in sources:
        # A host tensor costs no sync, and NumPy may edit it. An inference tensor has no version.
        if source.is_cpu or source.is_inference():
            return read()
        # Recomputation passes a detached alias, so a tensor is known by its memory.
        place = source.storage_offset(), source.shape, source.stride()
        key += ref(source.untyped_storage()), place, source._version
    if (identity := tuple(key)) not in cache:
        for stale in list(filter(_has_freed_source, cache)):
            del cache[stale]
        cache[identity] = read()
    return cache[identity]


def _has_freed_source(identity: tuple) -> bool:
    return any(storage() is None for storage in identity[1::3])


def on_host(bounds: Tensor) -> Tensor:
    """Copies a tensor to the host, at most once per forward pass."""
    return cached_for([bounds], "on the host", bounds.cpu)


def remember_on_host(on_device: Tensor, original: Tensor) -> None:
    """Lets `on_host(on_device)` return the `original` that it was copied from, with no sync."""
    cached_for([on_device], "on the host", lambda: original)
