"""Patches the start-up of `megatron.training`: its CUDA checks, JIT warm-up and first log line."""

from __future__ import annotations

import importlib

from megatron.core.transformer import TransformerConfig

from mindspeed_tp.backends import current_backend
from mindspeed_tp.backends.cpu.random import streams
from mindspeed_tp.layout.alternatives import round_up
from mindspeed_tp_patches.engine import Call, patch, temporary, versions
from mindspeed_tp_patches.policy import modules
from mindspeed_tp_patches.policy.layout_log import log_layout
from mindspeed_tp_patches.training import elastic
from mindspeed_tp_patches.training.flags import TRAINING, is_gated

KERNELS = "megatron.legacy.fused_kernels:load"


@patch(f"{TRAINING}.initialize:initialize_megatron", device="cpu", reason="It asserts on CUDA.")
def initialize(call: Call, allow_no_cuda: bool) -> object:
    return call(allow_no_cuda=True)


@patch(KERNELS, device="npu", releases=versions.COMPILES_LEGACY_KERNELS, reason="It needs nvcc.")
@patch(KERNELS, device="cpu", releases=versions.COMPILES_LEGACY_KERNELS, reason="It needs nvcc.")
def load_kernels(call: Call) -> None:
    """Does nothing: these kernels exist only for CUDA."""


@patch(
    f"{TRAINING}.initialize:_warmup_jit_function",
    reason="It halves a rank's FFN width, which may be odd, and draws random numbers.",
)
def warm_up(call: Call, config: TransformerConfig | None = None) -> None:
    sizes = config or importlib.import_module(TRAINING).get_args()
    width = sizes.ffn_hidden_size
    if width // sizes.tensor_model_parallel_size % 2 and is_gated(sizes):
        width = round_up(width, 2 * sizes.tensor_model_parallel_size)
    # On the CPU its dropout would advance the generator that is about to draw the weights.
    on_cpu = current_backend().is_host
    with temporary.attributes(sizes, ffn_hidden_size=width), streams.drawing_from(device=on_cpu):
        call()


@patch(
    f"{TRAINING}.training:setup_model_and_optimizer",
    reason="Logs the backend and the layout, and tells the agent of --elastic the vocabulary.",
)
def set_up(call: Call) -> tuple:
    result = call()
    log_layout(modules.decision_in(*result[0]))
    elastic.tell_agent(result[0])
    return result
