"""Lets several local ranks use one GPU, for checks and demos. It has never run on a GPU.

NCCL refuses that by default, so they use gloo, which cannot send, receive or coalesce calls on CUDA
tensors.
"""

from __future__ import annotations

import importlib
import os
from collections.abc import Callable
from contextlib import nullcontext
from functools import cache
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from mindspeed_tp import environment
from mindspeed_tp.backends.cpu.distributed import averaging

_DONE = SimpleNamespace(wait=lambda: None)


def backend() -> str:
    return environment.choice(environment.SHARED_GPU, ("gloo", "nccl")) or "gloo"


def prepare(rank: int) -> str:
    """Sets this process up to share its GPU, and returns the backend for its process group."""
    if backend() == "nccl":
        # NCCL accepts two ranks on one device if it takes them for different machines.
        os.environ.update(NCCL_HOSTID=f"rank-{rank}", NCCL_MNNVL_ENABLE="0")
        os.environ.update(NCCL_NET="Socket", NCCL_SOCKET_IFNAME="lo")
    else:
        _fill_gloos_gaps()
    return backend()


@cache
def _fill_gloos_gaps() -> None:
    changed = {
        "isend": sending_through_the_host(dist.isend),
        "irecv": receiving_through_the_host(dist.irecv),
        "batch_isend_irecv": _one_by_one,
        "all_reduce": _at_once(averaging(dist.all_reduce)),
    }
    for owner in (dist, dist.distributed_c10d):
        vars(owner).update(changed)
    _never_coalesce(importlib.import_module("megatron.core.distributed.param_and_grad_buffer"))


def _never_coalesce(buffers: Any) -> None:
    buffers._coalescing_manager = lambda *args, **kwargs: nullcontext(_DONE)
    buffers.dist_all_gather_func = _at_once(dist.all_gather_into_tensor)
    buffers.dist_reduce_scatter_func = _at_once(dist.reduce_scatter_tensor)


def sending_through_the_host(isend: Callable[..., Any]) -> Callable[..., Any]:
    def send(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        return isend(tensor.detach().to("cpu", copy=True), *args, **kwargs)

    return send


def receiving_through_the_host(irecv: Callable[..., Any]) -> Callable[..., Any]:
    def receive(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        staged = torch.empty_like(tensor, device="cpu")
        work = irecv(staged, *args, **kwargs)

        @cache
        def wait() -> None:
            work.wait()
            tensor.data.copy_(staged)

        return SimpleNamespace(wait=wait)

    return receive


def _one_by_one(operations: list[Any]) -> list[Any]:
    return [each.op(each.tensor, each.peer, each.group, each.tag) for each in operations]


def _at_once(collective: Callable[..., Any]) -> Callable[..., Any]:
    """Makes a collective blocking. Megatron waits only for the coalesced call, which is gone."""

    def run(*args: Any, async_op: bool = False, **kwargs: Any) -> Any:
        return collective(*args, **kwargs) or (_DONE if async_op else None)

    return run
