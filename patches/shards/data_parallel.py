"""Sums the gradients of replicated parameters, whose offsets in DDP's buffers vary by TP rank."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.distributed import DistributedDataParallel
from megatron.core.utils import get_attr_wrapped_model
from torch import Tensor

from mindspeed_tp_patches.engine import Call, patch, versions
from mindspeed_tp_patches.policy import modules


@patch(
    "megatron.core.distributed.finalize_model_grads:_allreduce_non_tensor_model_parallel_grads",
    reason="It assumes that all TP ranks lay out their gradient buffers alike, and that every "
    "query or key norm is replicated.",
)
def sum_replicated_gradients(
    call: Call, model: list[DistributedDataParallel], tp_group: dist.ProcessGroup | None
) -> None:
    sum_replicated(call, model, tp_group, versions.IGNORES_THE_MARK_TO_SUM.hold())


def sum_replicated(
    call: Call,
    model: list[DistributedDataParallel],
    tp_group: dist.ProcessGroup | None,
    ignores_marks: bool,
) -> None:
    """`ignores_marks` says that the called function skips `sum_gradients_across_tp_domain`."""
    group = modules.tp_group(tp_group)
    if call.argument("config").qk_layernorm:
        call = call.with_changes(model=[_without(_is_split_norm, chunk) for chunk in model])
    chunks = [chunk for chunk in model if hasattr(chunk, "param_to_bucket_group")]
    if group is None or group.size() == 1 or not modules.reasons_in(*chunks):
        return call()
    gradients = [parameter.main_grad for parameter, _ in _replicated(chunks)]
    data_group = chunks[0].intra_dp_cp_group

    if chunks[0].ddp_config.use_distributed_optimizer and data_group.size() > 1:
        # A rank has the reduced gradient only for its slice of each bucket, and one norm can lie
        # in different slices on different TP ranks. So first every rank gets all of it.
        for parameter, bucket in _replicated(chunks):
            _zero_outside_own_slice(parameter.main_grad, bucket.grad_data, data_group)
        _in_one_call(partial(dist.all_reduce, group=data_group), gradients)
    if ignores_marks:
        marked = [each.main_grad for each, _ in _replicated(chunks) if _is_marked("", each)]
        _in_one_call(partial(dist.all_reduce, group=group), marked)
        call = call.with_changes(model=[_without(_is_marked, c) for c in call.argument("model")])
    call()
    if chunks[0].dp_cp_group.size() > 2:
        # The order of a sum of three or more terms depends on the place in the buffer. Left
        # alone, the last bits would differ, and the replicas drift apart.
        first = dist.get_global_rank(group, 0)
        _in_one_call(partial(dist.broadcast, src=first, group=group), gradients)


def _is_split_norm(name: str, parameter: Tensor) -> bool:
    """Stock sums the gradients of query and key norms going by name, even if they are split."""
    is_split = getattr(parameter, "tensor_model_parallel", False)
    return is_split and ("q_layernorm" in name or "k_layernorm" in name)


def _is_marked(name: str, parameter: Tensor) -> bool:
    return getattr(parameter, "sum_gradients_across_tp_domain", False)


def _without(is_hidden: Callable[[str, Tensor], bool], chunk: Any) -> object:
    """Returns what stock reads of a chunk, with some of its parameters hidden."""
    named = get_attr_wrapped_model(chunk, "named_parameters")()
    others = [pair for pair in named if not is_hidden(*pair)]
    return SimpleNamespace(ddp_config=chunk.ddp_config, named_parameters=lambda: others)


def _replicated(chunks: list[DistributedDataParallel]) -> Iterator[tuple[Any, Any]]:
    """Yields each trained parameter that all TP ranks hold, with its bucket, in model order."""
    for chunk in chunks:
        for parameter in chunk.parameters():
            buckets = chunk.param_to_bucket_group.get(parameter)
            sharded = getattr(parameter, "tensor_model_parallel", False)
            if buckets and not sharded and getattr(parameter, "allreduce", True):
                yield parameter, buckets.param_to_bucket[parameter]


def _zero_outside_own_slice(gradient: Tensor, bucket: Tensor, group: dist.ProcessGroup) -> None:
    size = -(-bucket.numel() // group.size())  # Muon's compact buckets need not divide.
    start = bucket.storage_offset() + group.rank() * size - gradient.storage_offset()
    gradient.view(-1)[: max(start, 0)] = 0
    gradient.view(-1)[max(start + size, 0) :] = 0


def _in_one_call(collective: Callable[[Tensor], object], tensors: list[Tensor]) -> None:
    if tensors:
        flat = torch.cat([tensor.view(-1) for tensor in tensors])
        collective(flat)
        for tensor, piece in zip(tensors, flat.split([t.numel() for t in tensors]), strict=True):
            tensor.view(-1).copy_(piece)
