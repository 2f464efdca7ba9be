"""Helpers that keep a batch's padding out of the MoE routers' statistics.

A framework pads to a multiple of the TP size. A router that counts those tokens makes the result
depend on that size.
"""

from __future__ import annotations

from megatron.core.transformer import TransformerConfig
from torch import Tensor
from torch.distributed import ProcessGroup


def count_tokens(config: TransformerConfig) -> bool:
    """Returns whether the routers have a loss or a bias that every token contributes to."""
    coefficients = config.moe_aux_loss_coeff
    has_coefficient = any(coefficients) if isinstance(coefficients, list) else bool(coefficients)
    has_aux_loss = has_coefficient and "aux_loss" in str(config.moe_router_load_balancing_type)
    counts = has_aux_loss or config.moe_z_loss_coeff or config.moe_router_enable_expert_bias
    return bool(config.num_moe_experts and counts)


def own_tokens(mask: Tensor, config: TransformerConfig, group: ProcessGroup) -> Tensor:
    """Returns this rank's part of a `[batch, tokens]` mask. The TP size must divide `tokens`."""
    if not config.sequence_parallel:
        return mask
    return mask.chunk(group.size(), dim=1)[group.rank()].contiguous()
