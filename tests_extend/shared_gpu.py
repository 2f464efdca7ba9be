"""gloo cannot send or receive a GPU's tensors, which pipelines need where ranks share one GPU."""

from functools import cache
from types import SimpleNamespace

import torch
import torch.distributed as dist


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


@cache
def stage_transfers():
    changed = {
        "isend": sending_through_the_host(dist.isend),
        "irecv": receiving_through_the_host(dist.irecv),
        "batch_isend_irecv": _one_by_one,
    }
    for owner in (dist, dist.distributed_c10d):
        vars(owner).update(changed)
