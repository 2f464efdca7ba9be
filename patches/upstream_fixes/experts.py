"""Fixes for stock mixture-of-experts layers."""

from __future__ import annotations

from functools import cache
from typing import TYPE_CHECKING

from torch import Tensor

from mindspeed_tp import environment
from mindspeed_tp.collectives.sizes import sum_on_device
from mindspeed_tp_patches.engine import Call, patch, versions
from mindspeed_tp_patches.upstream_fixes import fixes, permalink

if TYPE_CHECKING:
    from megatron.core.transformer import MegatronModule
    from megatron.core.transformer.moe.router import TopKRouter

ROUTER = "megatron.core.transformer.moe.router:TopKRouter"


@fixes(permalink("core/tensor_parallel/layers.py", 886))
def mark_experts(module: MegatronModule) -> None:
    """Marks experts with their own TP size, so that DDP reduces them over the experts' groups."""
    if module.config.expert_tensor_parallel_size == module.config.tensor_model_parallel_size:
        return
    for parameter in module.parameters():
        parameter.allreduce = False
        if parameter.dim() == 1 and module.tp_group.size() == 1:  # the bias of a whole expert
            parameter.sequence_parallel, parameter.tensor_model_parallel = False, True


@fixes(permalink("core/transformer/moe/router.py", 505))
def average_logged_z_loss(router: TopKRouter) -> None:
    """Makes the log average the z-loss over the ranks. Stock logs that of one rank's tokens."""
    if not versions.ROUTER_LOGS_OWN_Z_LOSS.hold() or router.layer_number is None:
        return
    if versions.HAS_MOE_METRICS_TRACKER.hold():
        from megatron.core.transformer.moe.moe_logging import get_moe_metrics_tracker

        get_moe_metrics_tracker().metrics["z_loss"].avg_group = router.tp_dp_cp_group
    else:
        from megatron.core.transformer.moe.moe_utils import get_moe_layer_wise_logging_tracker

        get_moe_layer_wise_logging_tracker()["z_loss"]["avg_group"] = router.tp_dp_cp_group


@patch(
    f"{ROUTER}.attach_and_log_load_balancing_loss",
    releases=versions.ROUTER_SCALES_BY_OWN_TOKENS,
    part="MoE",
    reason="With a per-token loss it scales by one rank's token count.",
    upstream=permalink("core/transformer/moe/router.py", 465),
)
def scale_by_all_tokens(
    call: Call,
    router: TopKRouter,
    activation: Tensor,
    aux_loss: Tensor,
    aux_loss_coeff: float,
    valid_token_count: Tensor | int | None = None,
) -> Tensor:
    group = router.tp_cp_group
    if not router.calculate_per_token_loss or group.size() == 1:
        return call()
    if not versions.ROUTER_SCALES_BY_RANKS.hold():
        _warn_of_new_scale(group.size())
    if not versions.ROUTER_TAKES_A_PADDING_MASK.hold():
        # All ranks have equally many tokens. The logged loss is the ratio, so it is unchanged.
        return call(aux_loss=aux_loss * group.size(), aux_loss_coeff=aux_loss_coeff * group.size())
    own = len(activation) if valid_token_count is None else valid_token_count
    total = sum_on_device(own, activation, group)
    if versions.ROUTER_SCALES_BY_RANKS.hold():
        total = total / group.size()
    return call(valid_token_count=total)


@cache
def _warn_of_new_scale(ranks: int) -> None:
    environment.warn_once_per_job(
        "mindspeed-tp weights the router's losses as a one-rank run does. With a per-token loss, "
        f"stock Megatron before 0.19 would divide their weight by {ranks} (TP x CP)."
    )


@patch(
    f"{ROUTER}._apply_expert_bias",
    releases=versions.ROUTER_MASKS_ALONG_EXPERTS,
    part="MoE",
    reason="It broadcasts the padding mask along the experts instead of the tokens.",
    upstream=permalink("core/transformer/moe/router.py", 542),
)
def mask_padding_tokens(
    call: Call, router: TopKRouter, routing_map: Tensor, padding_mask: Tensor | None
) -> None:
    if padding_mask is not None and router.enable_expert_bias:
        routing_map = routing_map & ~padding_mask.reshape(-1, 1)  # [tokens, experts]
    call(routing_map=routing_map, padding_mask=None)
