"""Emulates `torch.cuda`'s devices, streams, events and statistics on the synchronous CPU."""

from __future__ import annotations

import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

from mindspeed_tp.backends.redirection import Redirection


class Event:
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._recorded_at = 0.0

    def record(self, stream: object = None) -> None:
        self._recorded_at = time.perf_counter()

    def elapsed_time(self, end_event: Event) -> float:
        return (end_event._recorded_at - self._recorded_at) * 1000

    def query(self) -> bool:
        return True

    def wait(self, stream: object = None) -> None: ...

    def synchronize(self) -> None: ...


class Stream(nullcontext[None]):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()

    @staticmethod
    def priority_range() -> tuple[int, int]:
        return 0, 0

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record()
        return event

    def query(self) -> bool:
        return True

    def wait_event(self, event: Event) -> None: ...

    def wait_stream(self, stream: Stream) -> None: ...

    def synchronize(self) -> None: ...


class _DeviceScope(nullcontext[None]):
    def __init__(self, device: object) -> None:
        super().__init__()


class _Devices:
    """Reports one device for each rank on this machine, as launch scripts expect."""

    _index = 0

    def device_count(self) -> int:
        return int(os.environ.get("LOCAL_WORLD_SIZE", "1"))

    def set_device(self, device: torch.device | str | int) -> None:
        self._index = device if isinstance(device, int) else torch.device(device).index or 0

    def current_device(self) -> int:
        return self._index


def _properties() -> SimpleNamespace:
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return SimpleNamespace(
        name="CPU",
        gcnArchName="CPU",  # torch.compile reads it where torch is built without CUDA
        major=0,
        minor=0,
        total_memory=memory,
        multi_processor_count=os.cpu_count(),
    )


def _stubs(owner: ModuleType, names: str, result: Callable[[], object]) -> Iterator[Redirection]:
    for name in names.split():
        # A new function for each name: torch.compile rejects one object under two torch names.
        def stub(*args: Any, **kwargs: Any) -> Any:
            return result()

        stub.__name__ = name
        yield Redirection(owner, name, stub)


def redirections() -> list[Redirection]:
    cuda, devices, stream = torch.cuda, _Devices(), Stream()
    usage = "memory_allocated memory_reserved max_memory_allocated max_memory_reserved"
    return [
        Redirection(cuda, "Event", Event),
        Redirection(cuda, "Stream", Stream),
        Redirection(cuda, "device", _DeviceScope),
        Redirection(cuda, "device_count", devices.device_count),
        Redirection(cuda, "set_device", devices.set_device),
        Redirection(cuda, "current_device", devices.current_device),
        *_stubs(cuda, "is_available is_current_stream_capturing", lambda: False),
        *_stubs(cuda, "is_bf16_supported", lambda: True),
        *_stubs(cuda, "synchronize set_stream reset_peak_memory_stats", lambda: None),
        *_stubs(cuda, "current_stream default_stream", lambda: stream),
        *_stubs(cuda, "stream", nullcontext),
        *_stubs(cuda, f"{usage} device_memory_used", lambda: 0),
        *_stubs(cuda, "memory_stats", lambda: defaultdict(int)),
        *_stubs(cuda, "get_device_properties", _properties),
        *_stubs(cuda, "mem_get_info", lambda: (_properties().total_memory,) * 2),
        *_stubs(cuda, "get_device_name", lambda: "CPU"),
        *_stubs(cuda, "get_device_capability", lambda: (0, 0)),
        *_stubs(cuda.nvtx, "range_push range_pop mark", lambda: None),
    ]
