"""Marks weights as split when `perform_initialization` is off.

Before 0.18, stock marks a weight only when it initialises it. The gradient norm counts only the
first rank's shard of an unmarked weight.
"""

from __future__ import annotations

from megatron.core import tensor_parallel
from torch import Tensor
from torch.nn import Module

from mindspeed_tp_patches.engine import Call, patch, versions
from mindspeed_tp_patches.upstream_fixes import fixes, permalink


@fixes(permalink("core/tensor_parallel/layers.py", 877))
def mark_as_split(weight: Tensor | None, dim: int, stride: int = 1) -> None:
    """Marks a weight as split along `dim`, if stock skipped that along with its initialisation."""
    if weight is not None and not hasattr(weight, "tensor_model_parallel"):
        tensor_parallel.set_tensor_model_parallel_attributes(weight, True, dim, stride)


@patch(
    "megatron.core.transformer.moe.experts:GroupedMLP.__init__",
    releases=versions.HAS_LEGACY_GROUPED_EXPERTS,
    part="MoE",
    reason="Without `perform_initialization` it does not mark its weights as split.",
    upstream=permalink("core/transformer/moe/experts.py", 196),
)
def mark_grouped_experts(call: Call, experts: Module) -> None:
    call()
    mark_as_split(experts.get_parameter("weight1"), dim=1)
    mark_as_split(experts.get_parameter("weight2"), dim=0)
