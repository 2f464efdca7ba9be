"""Where ranks share a GPU: gloo cannot send, receive or coalesce calls on its tensors."""

from contextlib import nullcontext
from functools import cache
from types import SimpleNamespace

import torch
import torch.distributed as dist
from megatron.core.distributed import param_and_grad_buffer


def sending_through_the_host(isend):
    def send(tensor, *args, **kwargs):
        return isend(tensor.detach().to("cpu", copy=True), *args, **kwargs)

    return send


def receiving_through_the_host(irecv):
    def receive(tensor, *args, **kwargs):
        staged = torch.empty_like(tensor, device="cpu")
        work = irecv(staged, *args, **kwargs)

        @cache
        def wait():
            work.wait()
            tensor.data.copy_(staged)

        return SimpleNamespace(wait=wait)

    return receive


def _one_by_one(operations):
    return [each.op(each.tensor, each.peer, each.group, each.tag) for each in operations]


def _at_once(collective):
    return lambda *args, async_op=False, **kwargs: collective(*args, **kwargs)


@cache
def stage_transfers():
    changed = {
        "isend": sending_through_the_host(dist.isend),
        "irecv": receiving_through_the_host(dist.irecv),
        "batch_isend_irecv": _one_by_one,
    }
    for owner in (dist, dist.distributed_c10d):
        vars(owner).update(changed)
    done = SimpleNamespace(wait=lambda: None)
    buffers = param_and_grad_buffer
    buffers._coalescing_manager = lambda *args, **kwargs: nullcontext(done)
    buffers.dist_all_gather_func = _at_once(dist.all_gather_into_tensor)
    buffers.dist_reduce_scatter_func = _at_once(dist.reduce_scatter_tensor)
