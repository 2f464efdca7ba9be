"""Patches the start-up of `megatron.training`: its CUDA checks, JIT warm-up and first log line."""

from __future__ import annotations

import importlib

from megatron.core.transformer import TransformerConfig

from mindspeed_tp import environment
from mindspeed_tp.backends import current_backend
from mindspeed_tp.backends.cpu.random import streams
from mindspeed_tp.layout import axes
from mindspeed_tp.layout.alternatives import round_up
from mindspeed_tp.layout.decision import Unaligned
from mindspeed_tp_patches.engine import Call, patch, temporary, versions
from mindspeed_tp_patches.policy import modules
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


@patch(f"{TRAINING}.training:setup_model_and_optimizer", reason="Logs the backend and the layout.")
def log_layout(call: Call) -> tuple:
    result = call()
    backend, decision = current_backend(), modules.decision_in(*result[0])
    if environment.is_first_rank():
        layers = _describe(decision) if decision else "stock's layers"
        print(f"mindspeed-tp: {backend.device} with {backend.collectives}; {layers}", flush=True)
    return result


def _describe(decision: Unaligned) -> str:
    layout, attention = decision.layout, decision.layout.attention
    owned = tuple(len(attention.owned_groups(rank)) for rank in range(layout.ranks))
    heads = f"heads {attention.heads.sizes}, K/V {owned}"
    if attention.splits_heads:
        heads = f"a part of head {tuple(each.start for each in attention.heads_by_rank)}"
    parts = [heads] if decision.uses_unaligned(axes.HEADS) else []
    for name, axis in (("FFN", axes.FFN), ("vocabulary", axes.VOCABULARY)):
        if axis in layout.splits and decision.uses_unaligned(axis):
            parts.append(f"{name} {layout[axis].sizes}")
    text = f"unaligned layers, by TP rank: {', '.join(parts)}"
    if axes.EXPERTS in layout.uneven:
        text += f"; by EP rank: experts {layout[axes.EXPERTS].sizes}"
    if settings := decision.stock_settings:
        text += f"; stock's layers for {', '.join(setting.text for setting in settings)}"
    return text
