"""Gives gloo to the process groups that ask for NCCL."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from mindspeed_tp.backends import consensus
from mindspeed_tp.backends.detection import installation_facts
from mindspeed_tp.backends.redirection import Redirection, in_each, wrap


def _on_gloo(original: Callable[..., Any], default: str | None = None) -> Callable[..., Any]:
    signature = inspect.signature(original)

    @functools.wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        arguments = signature.bind(*args, **kwargs).arguments
        if "nccl" in str(arguments.get("backend") or default).lower():
            arguments["backend"] = "gloo"
        for gpu_only in ("device_id", "device_ids", "pg_options"):
            arguments.pop(gpu_only, None)
        return original(**arguments)

    return call


def _sending_an_alias(original: Callable[..., Any]) -> Callable[..., Any]:
    """Sends an alias: pipelines free a tensor right after `isend`, which is safe only on a GPU."""

    @functools.wraps(original)
    def isend(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        return original(tensor.detach(), *args, **kwargs)

    return isend


def averaging(original: Callable[..., Any]) -> Callable[..., Any]:
    """Adds `ReduceOp.AVG`, which older gloo lacks and Megatron uses for logs and some norms."""

    @functools.wraps(original)
    def all_reduce(
        tensor: Tensor,
        op: object = dist.ReduceOp.SUM,
        group: dist.ProcessGroup | None = None,
        async_op: bool = False,
    ) -> Any:
        if op == dist.ReduceOp.AVG:
            tensor.detach().div_(dist.get_world_size(group))
            op = dist.ReduceOp.SUM
        return original(tensor, op, group, async_op)

    return all_reduce


def _of_any_sizes(original: Callable[..., Any]) -> Callable[..., Any]:
    """Gathers unequal tensors by one broadcast for each rank, as NCCL does and gloo does not."""

    @functools.wraps(original)
    def all_gather(
        tensor_list: list[Tensor],
        tensor: Tensor,
        group: dist.ProcessGroup | None = None,
        async_op: bool = False,
    ) -> Any:
        if len({each.shape for each in tensor_list}) <= 1:
            return original(tensor_list, tensor, group, async_op)
        tensor_list[dist.get_rank(group)].detach().copy_(tensor.detach())
        *earlier, last = (
            dist.broadcast(each, group=group, async_op=True, group_src=rank)
            for rank, each in enumerate(tensor_list)
        )
        for work in earlier if async_op else (*earlier, last):
            work.wait()
        return last if async_op else None

    return all_gather


def _of_any_shapes(original: Callable[..., Any]) -> Callable[..., Any]:
    """NCCL compares only the numbers of elements, while gloo also compares the shapes."""

    @functools.wraps(original)
    def gather(output_tensor: Tensor, input_tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        if output_tensor.dim() != input_tensor.dim():
            output_tensor, input_tensor = output_tensor.view(-1), input_tensor.reshape(-1)
        return original(output_tensor, input_tensor, *args, **kwargs)

    return gather


def _as_bytes(original: Callable[..., Any]) -> Callable[..., Any]:
    """gloo would cast all tensors of a coalesced gather to one dtype, as bf16 beside FP8."""

    def gather(group: object, outputs: list[Tensor], inputs: list[Tensor], *options: Any) -> Any:
        if len({each.dtype for each in inputs}) > 1:
            outputs, inputs = ([t.view(torch.uint8) for t in each] for each in (outputs, inputs))
        return original(group, outputs, inputs, *options)

    return gather


def _comparing_first(original: Callable[..., Any]) -> Callable[..., Any]:
    """Compares the ranks' set-up before gloo connects, which would hang if a rank is on a GPU.

    A GPU rank connects later, so it answers from Megatron's `initialize_model_parallel`.
    """
    signature = inspect.signature(original)

    @functools.wraps(original)
    def make_group(*args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs).arguments
        if not dist.is_initialized() and given["group_size"] > 1 and given["backend"] == "gloo":
            store = dist.PrefixStore(f"{given['group_name']}/", given["store"])
            ranks, rank = list(range(given["group_size"])), given["group_rank"]
            consensus.require_same("set-up", installation_facts(), store, ranks, rank)
        return original(*args, **kwargs)

    return make_group


def redirections() -> list[Redirection]:
    wrappers = {
        "init_process_group": _on_gloo(dist.init_process_group, default="nccl"),
        "new_group": _on_gloo(dist.new_group),
        "isend": _sending_an_alias(dist.isend),
        "all_gather": _of_any_sizes(dist.all_gather),
        "all_gather_into_tensor": _of_any_shapes(dist.all_gather_into_tensor),
        "barrier": _on_gloo(dist.barrier),
    }
    if torch.__version__ < "2.13":
        wrappers["all_reduce"] = averaging(dist.all_reduce)
    helper = wrap(dist.distributed_c10d, "_new_process_group_helper", _comparing_first)
    name = "all_gather_single" if torch.__version__ >= "2.13" else "allgather_into_tensor"
    coalesced = wrap(dist.ProcessGroup, f"{name}_coalesced", _as_bytes)
    return helper + coalesced + in_each((dist, dist.distributed_c10d), wrappers)
