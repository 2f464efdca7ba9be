"""Sends the data loader's attention mask to all ranks as document lengths, not as a matrix."""

from __future__ import annotations

import importlib
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import torch
from megatron.core import parallel_state
from torch import Tensor
from torch.distributed import ProcessGroup

from mindspeed_tp.collectives import context_parallel
from mindspeed_tp.ops.attention.document_mask import DocumentMask, share
from mindspeed_tp_patches.engine import Call, patch, versions
from mindspeed_tp_patches.policy.job import job

KEY = "attention_mask"
BROADCAST = "It sends a matrix of the sequence squared with each microbatch."


@patch(
    "megatron.core.datasets.gpt_dataset:_get_ltor_masks_and_position_ids",
    reason="It builds a float32 matrix of the sequence squared for each sample.",
)
def build_mask(
    call: Call,
    data: Tensor,
    eod_token: int,
    reset_attention_mask: bool,
    create_attention_mask: bool,
) -> tuple[Tensor | None, Tensor, Tensor]:
    if not (job.masks_are_lengths and create_attention_mask):
        return call()
    _, loss_mask, positions = call(create_attention_mask=False)
    starts = []
    if reset_attention_mask and eod_token is not None:
        starts = ((data[:-1] == eod_token).nonzero()[:, 0] + 1).tolist()
    lengths = tuple(stop - start for start, stop in pairwise([0, *starts, len(data)]))
    return DocumentMask((lengths,), data.device, is_batch=False), loss_mask, positions


@patch(
    "megatron.training.utils:get_batch_on_this_tp_rank",
    releases=versions.BATCH_IS_SHARED_IN_TRAINING,
    reason=BROADCAST,
)
def read_and_share_batch(call: Call, data_iterator: Iterator[dict] | None) -> dict[str, Any]:
    flags = importlib.import_module("megatron.training").get_args()
    if not (job.masks_are_lengths and flags.create_attention_mask_in_dataloader):
        return call()
    group, batch = parallel_state.get_tensor_model_parallel_group(), {}
    if group.rank() == 0 and data_iterator is not None:
        batch = next(data_iterator)
    masks = share([batch.get(KEY)], flags.micro_batch_size, flags.seq_length, group)
    if masks is None:
        return call(data_iterator=iter([batch]))
    without_mask = {key: value for key, value in batch.items() if key != KEY}
    flags.create_attention_mask_in_dataloader = False
    try:
        return call(data_iterator=iter([without_mask])) | {KEY: masks[0]}
    finally:
        flags.create_attention_mask_in_dataloader = True


@patch(
    "megatron.core.utils:get_batch_on_this_tp_rank",
    releases=versions.BATCH_IS_SHARED_IN_CORE,
    reason=BROADCAST,
)
def share_batch(
    call: Call,
    batch: dict[str, Any],
    create_attention_mask_in_dataloader: bool,
    micro_batch_size: int,
    seq_length: int,
    broadcast_group: ProcessGroup,
) -> dict[str, Any]:
    if not (job.masks_are_lengths and create_attention_mask_in_dataloader):
        return call()
    masks = share([(batch or {}).get(KEY)], micro_batch_size, seq_length, broadcast_group)
    if masks is None:
        return call()
    return call(create_attention_mask_in_dataloader=False) | {KEY: masks[0]}


@patch(
    "megatron.core.utils:get_batch_on_this_cp_rank",
    reason="It splits the mask as a matrix, and fails obscurely on a length that does not fit.",
)
def split_batch(
    call: Call,
    batch: dict[str, Any],
    cp_group: ProcessGroup | None = None,
    use_contiguous_cp: bool = False,
    is_hybrid_cp: bool = False,
    dynamic_cp: bool = False,
) -> dict[str, Any]:
    if use_contiguous_cp or batch.get("cu_seqlens") is not None:
        return call()
    group, mask = cp_group or parallel_state.get_context_parallel_group(), batch.get(KEY)
    if group.size() == 1:
        return call()
    if not (is_hybrid_cp or dynamic_cp):  # Those take a group of their own for each batch.
        for rows in filter(torch.is_tensor, map(batch.get, ("tokens", "input_ids", "labels"))):
            context_parallel.check_length(rows.size(1), group.size())
    if not isinstance(mask, DocumentMask):
        return call()
    own = mask.like(mask.device, context_parallel.own_positions(mask.size(-1), group))
    if DocumentMask.is_unread(mask):
        batch[KEY] = None  # in place, as the original works
    batch = call()
    batch[KEY] = own if batch[KEY] is None else own.with_matrix(batch[KEY])
    return batch
