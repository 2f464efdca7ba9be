"""Lets code that was written for equal shards run as on one rank, by replacing its TP group."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any, NoReturn

from megatron.core import parallel_state
from torch.distributed import ProcessGroup

_DEFAULT_GROUP = "_TENSOR_MODEL_PARALLEL_GROUP"
#: A program can set these, and Megatron then does not ask the group.
_OVERRIDES = "_MPU_TENSOR_MODEL_PARALLEL_WORLD_SIZE", "_MPU_TENSOR_MODEL_PARALLEL_RANK"


class StandInGroup(ProcessGroup):
    """A group of one rank. It has no backend, so making one involves no other rank."""

    def __init__(self, size: int = 1) -> None:
        super().__init__(0, size)  # type: ignore[call-arg]

    def allreduce(self, *args: Any, **kwargs: Any) -> Any:
        return SimpleNamespace(wait=lambda: None)

    def __deepcopy__(self, memo: dict) -> StandInGroup:
        return self


ONE_RANK = StandInGroup()


class SizeOnlyGroup(StandInGroup):
    """A group for code that must treat all ranks alike. Any use but its size raises `refusal()`."""

    def __init__(self, size: int, refusal: Callable[[], Exception]) -> None:
        super().__init__(size)
        self._refusal = refusal

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise self._refusal()

    rank = allreduce = allgather = _allgather_base = alltoall_base = _refuse
    all_gather_single = reduce_scatter_single = _reduce_scatter_base = broadcast = _refuse


@contextmanager
def as_default(group: ProcessGroup, config: Any = None) -> Iterator[None]:
    """Makes `group` the TP group of Megatron's `parallel_state`, and its size that of `config`."""
    state, config = vars(parallel_state), config or SimpleNamespace(tensor_model_parallel_size=1)
    before = {name: state[name] for name in (_DEFAULT_GROUP, *_OVERRIDES)}
    size, config.tensor_model_parallel_size = config.tensor_model_parallel_size, group.size()
    state.update({_DEFAULT_GROUP: group}, **dict.fromkeys(_OVERRIDES))
    try:
        yield
    finally:
        state.update(before)
        config.tensor_model_parallel_size = size
