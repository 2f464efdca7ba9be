"""One rank of a tensor-parallel group, alone in its process. Its collectives move nothing."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch._subclasses import FakeTensor
from torch.testing._internal.distributed.fake_pg import FakeStore

_fake_reduce_scatter = dist.ProcessGroup._reduce_scatter_base


def become(rank: int, ranks: int) -> None:
    """Replaces this process's groups by torch's fake ones."""
    from megatron.core import parallel_state

    parallel_state.destroy_model_parallel()
    if dist.is_initialized():
        dist.destroy_process_group()
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=ranks)
    parallel_state.initialize_model_parallel(ranks, create_gloo_process_groups=False)
    dist.all_to_all_single = _all_to_all
    if torch.__version__ < "2.13":
        dist.ProcessGroup._reduce_scatter_base = _reduce_scatter


def _all_to_all(incoming: Any, outgoing: Any, source: Any, to: Any, *args: Any, **more: Any) -> Any:
    """The fake group fills the output from the input, so it rejects an empty real input."""
    if incoming.is_cuda:  # GEMMs run faster on the NaNs that unwritten memory may hold.
        incoming.normal_()
    if not outgoing.numel() and not isinstance(outgoing, FakeTensor):
        outgoing, to = incoming, source
    return dist.distributed_c10d.all_to_all_single(incoming, outgoing, source, to, *args, **more)


def _reduce_scatter(group: Any, own: Any, whole: Any, *options: Any) -> Any:
    """The older fake group leaves the output unwritten."""
    own.copy_(whole[: len(own)])
    return _fake_reduce_scatter(group, own, whole, *options)
