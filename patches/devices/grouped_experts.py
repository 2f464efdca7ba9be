"""Runs the separate expert modules of a `SequentialMLP` with one grouped GEMM per linear."""

from __future__ import annotations

from copy import copy
from typing import Any

from megatron.core.tensor_parallel.layers import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer.mlp import MLP
from torch import Tensor
from torch.nn import Module

from mindspeed_tp.backends.kernels.available import serves
from mindspeed_tp.layers.linear import (
    UnalignedColumnParallelLinear,
    UnalignedRowParallelLinear,
    gemm_is_patched,
)
from mindspeed_tp.ops import user_code
from mindspeed_tp.ops.gemm import expert_gemm
from mindspeed_tp_patches.engine import Call, patch

_LINEARS: dict[str, tuple[Any, Any]] = {
    "linear_fc1": (ColumnParallelLinear, UnalignedColumnParallelLinear),
    "linear_fc2": (RowParallelLinear, UnalignedRowParallelLinear),
}


@patch(
    "megatron.core.transformer.moe.experts:SequentialMLP.forward",
    device="npu",
    part="MoE",
    reason="Under --moe-grouped-gemm without TE, it runs the experts one by one.",
)
def run_together(
    call: Call,
    module: Module,
    permuted_local_hidden_states: Tensor,
    tokens_per_expert: Tensor,
    permuted_probs: Tensor,
) -> tuple[Tensor, None]:
    config: Any = module.config
    tokens = permuted_local_hidden_states
    experts = list(module.get_submodule("local_experts").children())
    is_usual = not (config.add_bias_linear or config.moe_apply_probs_on_input or config.fp8)
    is_wanted = config.moe_grouped_gemm and len(experts) > 1 and serves("experts", tokens)
    can_group = is_usual and is_wanted and all(map(_is_plain, experts))
    if not can_group or user_code.is_user_code(call.original):
        return call()
    # Reuse Megatron's MLP for its activation, with linears that each run all experts.
    joint, counts = copy(experts[0]), tokens_per_expert.tolist()
    joint._modules = dict(joint._modules) | {
        name: _AllExperts([expert.get_submodule(name) for expert in experts], counts)
        for name in _LINEARS
    }
    return joint.forward(tokens, permuted_probs)


class _AllExperts(Module):
    def __init__(self, linears: list[Any], counts: list[int]) -> None:
        super().__init__()
        self.linears, self.counts = linears, counts

    def forward(self, tokens: Tensor) -> tuple[Tensor, None]:
        for linear in self.linears:
            for hook in linear._forward_pre_hooks.values():
                hook(linear, (tokens,))  # Megatron's DDP waits in these for gathered weights.
        weights = [linear.weight for linear in self.linears]
        fusion = self.linears[0].gradient_accumulation_fusion
        return expert_gemm(tokens, weights, self.counts, fusion), None


def _is_plain(expert: Any) -> bool:
    """Whether grouping would skip no user code and no communication inside this expert."""
    if not user_code.output_is_private(expert, MLP) or isinstance(expert.activation_func, Module):
        return False
    for name, (stock, unaligned) in _LINEARS.items():
        linear = getattr(expert, name)
        kind = unaligned if isinstance(linear, unaligned) else stock
        if not user_code.output_is_private(linear, kind) or user_code.is_user_code(stock.forward):
            return False
        if gemm_is_patched(vars(linear).get("_forward_impl") or stock._forward_impl):
            return False
        if linear.tp_group.size() > 1 and not linear.explicit_expert_comm:
            return False
    return True
