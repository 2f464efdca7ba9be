"""Removes the host syncs that stock makes for each tensor or layer without TE's kernels."""

from __future__ import annotations

from torch import Tensor

from mindspeed_tp.backends.kernels.available import serves
from mindspeed_tp.backends.kernels.optimizer import joint_norm
from mindspeed_tp.ops.pass_cache import on_host
from mindspeed_tp_patches.engine import Call, patch, versions

NORM = "megatron.core.utils:local_multi_tensor_l2_norm"
PER_TENSOR = "It copies each tensor's norm to the host."


@patch(NORM, device="npu", reason=PER_TENSOR)
@patch(NORM, device="cuda", reason=PER_TENSOR)
def gradient_norm(call: Call, tensor_lists: list[list[Tensor]]) -> tuple[Tensor, None]:
    tensors = [tensor for each in tensor_lists for tensor in each]
    if tensors and all(serves("gradient-norm", tensor) for tensor in tensors):
        return joint_norm(tensors), None
    return call()


@patch(
    "megatron.core.models.common.embeddings.rope_utils:_apply_rotary_pos_emb_thd",
    releases=versions.ROPE_READS_EACH_DOCUMENT,
    reason="It copies `cu_seqlens` to the host in every layer, and may fail on an empty document.",
)
def rotate_documents(call: Call, cu_seqlens: Tensor) -> Tensor:
    return call(cu_seqlens=on_host(cu_seqlens).unique_consecutive())
