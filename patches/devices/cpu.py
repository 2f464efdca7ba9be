"""Patches that Megatron needs on the CPU, beyond the redirections of torch."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from mindspeed_tp.backends.cpu.random import streams
from mindspeed_tp_patches.engine import Call, patch, temporary

RANDOM = "megatron.core.tensor_parallel.random"


@patch(f"{RANDOM}:_set_cuda_rng_state", device="cpu", reason="It needs a CUDA generator.")
def set_rng_state(call: Call, new_state: torch.Tensor) -> None:
    streams.device.set_state(new_state)


@patch(
    f"{RANDOM}:CudaRNGStatesTracker.fork",
    device="cpu",
    reason="Draws inside a fork must come from the forked stream.",
)
@contextmanager
def fork(call: Call, tracker: object) -> Iterator[None]:
    # The original checks that the host stream is unchanged, so that one must be active.
    with streams.drawing_from(device=False), call(), streams.drawing_from(device=True):
        yield


@patch(
    "megatron.core.transformer.module:MegatronModule.__call__",
    device="cpu",
    reason="Dropout must come from the device stream, which is the same on all TP ranks.",
)
def call_module(call: Call, module: object) -> object:
    with streams.drawing_from(device=True):
        return call()


@patch(
    "megatron.core.optimizer.cpu_offloading.hybrid_optimizer"
    ":HybridDeviceOptimizer._get_sub_optimizer_param_groups",
    device="cpu",
    reason="It offloads only parameters that say they are on CUDA, and fails on the others.",
)
def offload(call: Call, optimizer: torch.optim.Optimizer, offload_fraction: float) -> object:
    on_device = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    with temporary.attributes(torch.Tensor, is_cuda=property(lambda t: id(t) in on_device)):
        return call(offload_fraction=1.0)


@patch(
    "megatron.core.transformer.moe.moe_utils:maybe_move_tensor_to_cpu",
    device="cpu",
    part="MoE",
    reason="It converts only CUDA tensors to NumPy, and all-to-all needs its sizes in NumPy.",
)
def to_host(call: Call, as_numpy: bool) -> object:
    value = call()
    return value.numpy() if as_numpy and torch.is_tensor(value) else value


@patch(
    "megatron.core.models.common.embeddings.yarn_rotary_pos_embedding:YarnRotaryEmbedding.__init__",
    device="cpu",
    reason="It makes a torch.device from a bare index, which needs an accelerator.",
)
def build_yarn(call: Call, embedding: object, use_cpu_initialization: bool) -> None:
    call(use_cpu_initialization=True)
