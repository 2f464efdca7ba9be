"""Adds what NCCL has and HCCL lacks: reductions of some dtypes, and the group options."""

from __future__ import annotations

import functools
import importlib
import inspect
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup, ReduceOp

from mindspeed_tp.backends.redirection import Redirection, in_each

UNREDUCIBLE = (torch.float64, torch.bool, torch.uint8)
_HOST_REDUCTIONS = {"SUM": "sum", "AVG": "mean", "PRODUCT": "prod", "MIN": "amin", "MAX": "amax"}


def all_reduce_unreducible(
    tensor: Tensor, op: dist.ReduceOp.RedOpType, group: ProcessGroup | None
) -> None:
    """All-reduces, exactly and in place, a small tensor of a dtype that HCCL cannot reduce."""
    if tensor.dtype != torch.float64:
        wide = tensor.int()
        dist.all_reduce(wide, op, group)
        tensor.copy_(wide)
        return
    # Most NPUs cannot compute in float64 either, so its bits travel as integers to every host.
    bits = tensor.cpu().flatten().view(torch.int32).to(tensor.device)
    gathered = [torch.empty_like(bits) for _ in range(dist.get_world_size(group))]
    dist.all_gather(gathered, bits, group)
    terms = torch.stack(gathered).cpu().view(torch.float64)
    names = [name for kind, name in _HOST_REDUCTIONS.items() if op == getattr(ReduceOp, kind)]
    if not names:
        raise ValueError(f"{op} is not defined for float64 on HCCL. Reduce in float32.")
    tensor.copy_(getattr(torch, names[0])(terms, 0).view(tensor.shape))


def _for_all_dtypes(original: Callable[..., Any]) -> Callable[..., Any]:
    signature = inspect.signature(original)

    @functools.wraps(original)
    def reduce(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        if tensor.dtype not in UNREDUCIBLE or tensor.device.type != "npu":
            return original(tensor, *args, **kwargs)
        given = signature.bind(tensor, *args, **kwargs).arguments
        if given.get("group") is dist.GroupMember.NON_GROUP_MEMBER:
            return original(tensor, *args, **kwargs)
        all_reduce_unreducible(tensor, given.get("op", ReduceOp.SUM), given.get("group"))
        # Reduce a dummy, to return a real handle that completes after the copy.
        flag = tensor.new_zeros(1, dtype=torch.int32)
        return original(**given | {"tensor": flag}) if given.get("async_op") else None

    return reduce


def redirections() -> list[Redirection]:
    hccl = importlib.import_module("torch_npu._C")._distributed_c10d.ProcessGroupHCCL
    options = hccl.Options
    construct = options.__init__

    def with_priority(self: Any, is_high_priority_stream: bool = False) -> None:
        construct(self)
        self.is_high_priority_stream = is_high_priority_stream

    reductions = {name: _for_all_dtypes(getattr(dist, name)) for name in ("all_reduce", "reduce")}
    return [
        Redirection(dist, "ProcessGroupNCCL", hccl),  # Only later torch_npu does this itself.
        Redirection(options, "__init__", with_priority),
        Redirection(options, "config", SimpleNamespace()),  # accepts and ignores NCCL's tuning
        *in_each((dist, dist.distributed_c10d), reductions),
    ]
