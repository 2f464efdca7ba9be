"""Patches that Megatron needs on Ascend, beyond the redirections of torch."""

from __future__ import annotations

import torch
from torch import Tensor

from mindspeed_tp.backends.kernels import pointwise
from mindspeed_tp.backends.kernels.available import chosen, serves
from mindspeed_tp.backends.kernels.optimizer import FusedAdamW
from mindspeed_tp.collectives import forward_context
from mindspeed_tp.ops.pass_cache import cached_for
from mindspeed_tp_patches.engine import Call, patch, versions


@patch(
    "megatron.core.tensor_parallel.random:_set_cuda_rng_state",
    device="npu",
    reason="It waits for CUDA to start, and so never sets the state.",
)
def set_rng_state(call: Call, new_state: Tensor, device: int, graph_safe: bool) -> None:
    if graph_safe:
        raise NotImplementedError("CUDA graphs do not run on Ascend. Turn them off.")
    torch.cuda.set_rng_state(new_state, torch.cuda.current_device() if device == -1 else device)


@patch(
    "megatron.core.fusions.fused_bias_swiglu:bias_swiglu_impl",
    device="npu",
    reason="Ascend has a fused kernel for it.",
)
def swiglu(call: Call, input: Tensor, bias: Tensor | None) -> Tensor:
    if any(call.argument(name) for name in call.target.names[2:]):  # clamping, FP8 or offloading
        return call()
    return pointwise.swiglu(input if bias is None else input + bias)


@patch(
    "megatron.core.models.common.embeddings.rope_utils:_apply_rotary_pos_emb_bshd",
    device="npu",
    reason="Ascend has a fused kernel for it.",
)
def rotate(
    call: Call,
    t: Tensor,
    freqs: Tensor,
    rotary_interleaved: bool,
    mscale: float,
    multi_latent_attention: bool | None = None,
    mla_rotary_interleaved: bool = False,
    inverse: bool = False,
    mla_output_remove_interleaving: bool = False,
) -> Tensor:
    # The kernel is documented for factors from -1 to 1.
    is_usual = t.dim() == freqs.dim() == 4 and abs(mscale) <= 1 and not freqs.requires_grad
    if not (is_usual and serves("rope", t)) or inverse or mla_output_remove_interleaving:
        return call()

    def factors() -> list[Tensor]:
        return [(each * mscale).to(t.dtype) for each in (freqs.cos(), freqs.sin())]

    sources = forward_context.current().rope_inputs or (freqs,)
    cos, sin = cached_for(sources, ("rope", freqs.shape, mscale, t.dtype), factors)
    rotary, rest = t[..., : freqs.size(-1)], t[..., freqs.size(-1) :]
    if multi_latent_attention or mla_rotary_interleaved:
        rotary = torch.cat([rotary[..., ::2], rotary[..., 1::2]], dim=-1)
    rotated = pointwise.rotate(rotary, cos, sin, rotary_interleaved)
    return torch.cat([rotated, rest], dim=-1) if rest.size(-1) else rotated


@patch(
    "megatron.core.models.common.embeddings.rope_utils:apply_rotary_pos_emb",
    device="npu",
    reason="For packed documents it makes new angles in each call, whose cosines are the same.",
)
def rotate_packed(call: Call, freqs: Tensor, cu_seqlens: Tensor | None) -> Tensor:
    if cu_seqlens is None:
        return call()
    with forward_context.changed(rope_inputs=(freqs, cu_seqlens)):
        return call()


@patch(
    "megatron.core.optimizer.optimizer:MegatronOptimizer.__init__",
    device="npu",
    reason="Without TE or Apex it gets torch's unfused AdamW.",
)
def fuse_adamw(call: Call, wrapper: object, optimizer: object) -> None:
    if "adamw" in chosen("npu"):
        FusedAdamW.take_over(optimizer)
    call()


@patch(
    "megatron.core.dist_checkpointing.strategies.filesystem_async"
    ":FileSystemWriterAsync.preload_tensors",
    device="npu",
    releases=versions.FORKS_TO_SAVE,
    reason="It copies to pinned memory, which the forked writer may be unable to read.",
)
def copy_before_fork(call: Call) -> object:
    return call(non_blocking=False)


@patch(
    "megatron.training.dist_signal_handler:get_device",
    device="npu",
    reason="It knows only NCCL and gloo.",
)
def signal_device(call: Call, local_rank: int | None) -> torch.device:
    if torch.distributed.get_backend() != "hccl":
        return call()
    return torch.device("npu" if local_rank is None else f"npu:{local_rank}")
