"""The router's losses, which take a rank's tokens times the number of ranks for all tokens."""

from __future__ import annotations

from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from mindspeed_tp import environment
from mindspeed_tp.collectives import sequence
from mindspeed_tp.collectives.scope import ScopedVariable
from mindspeed_tp.layout import Split
from mindspeed_tp_patches.engine.registry import Original, bind, patch
from mindspeed_tp_patches.policy import choice

ROUTER = "megatron.core.transformer.moe.router:TopKRouter"
UTILS = "megatron.core.transformer.moe.moe_utils"

#: What the z-loss is to be multiplied by: in its value, and in its gradient alone.
_z_factors: ScopedVariable[tuple[Any, int]] = ScopedVariable("z_factors")
_uneven_rows: ScopedVariable[Split] = ScopedVariable("uneven_rows")


@patch(f"{ROUTER}.routing", reason="Its losses need to know how the tokens are split.")
def route(original: Original, router: Any, logits: Tensor, *args: Any, **kwargs: Any) -> Any:
    split = None
    if router.config.sequence_parallel and router.training:
        split = sequence.uneven_split_of_local(logits, router.tp_group)
    with _uneven_rows.set(split):
        return original(router, logits, *args, **kwargs)


@patch(
    f"{UTILS}:get_tokens_per_expert_and_token_count",
    reason="It assumes equally many tokens on all ranks.",
)
def count(original: Original, *args: Any, **kwargs: Any) -> Any:
    call = bind(original, *args, **kwargs)
    if _uneven_rows.get():  # With a mask, it adds up the tokens that were routed.
        call.arguments["with_padding_mask"] = True
    per_expert, own, total = original(*call.args, **call.kwargs)
    if call.arguments["with_padding_mask"] and choice.megatron_release() < (0, 20):
        # Stock takes this from the counts that it has just summed in place.
        own = call.arguments["routing_map"].sum() / call.arguments["topk"]
    return per_expert, own, total


@patch(
    f"{ROUTER}.attach_and_log_load_balancing_loss",
    before="0.20",
    reason="With a per-token loss it scales by one rank's tokens.",
)
def scale_by_all_tokens(original: Original, router: Any, *args: Any, **kwargs: Any) -> Any:
    call, group = bind(original, router, *args, **kwargs), router.tp_cp_group
    if router.calculate_per_token_loss and group.size() > 1:
        if not _scales_by_ranks():
            _warn_of_new_scale(group.size())
        own, activation = call.arguments["valid_token_count"], call.arguments["activation"]
        total = _sum(len(activation) if own is None else own, activation, group)
        call.arguments["valid_token_count"] = total / (group.size() if _scales_by_ranks() else 1)
    return original(*call.args, **call.kwargs)


@patch(f"{ROUTER}.apply_z_loss", reason="It averages the ranks' means, whatever their counts.")
def weigh_z_loss(original: Original, router: Any, *args: Any, **kwargs: Any) -> Any:
    arguments, group = bind(original, router, *args, **kwargs).arguments, router.tp_cp_group
    mask, split = arguments["padding_mask"], _uneven_rows.get()
    active = router.config.moe_z_loss_coeff is not None and router.training
    factors: tuple[Any, int] | None = None
    if not (active and torch.is_grad_enabled()) or group.size() == 1:
        pass
    elif router.calculate_per_token_loss:
        factors = None if _scales_by_ranks() else (1, group.size())
    elif mask is not None:
        own = (~mask).sum()
        factors = own * group.size() / _sum(own, mask, group).clamp(min=1), 1
    elif split:
        factors = split.sizes[router.tp_group.rank()] * split.ranks / split.total, 1
    with _z_factors.set(factors):
        return original(router, *args, **kwargs)


@patch(f"{UTILS}:z_loss_func", reason="It is a mean over one rank's tokens.")
def z_loss(original: Original, *args: Any, **kwargs: Any) -> Tensor:
    loss, factors = original(*args, **kwargs), _z_factors.get()
    if factors is None:
        return loss
    share, unlogged = factors
    return share * (loss.detach() + unlogged * (loss - loss.detach()))


@patch(
    f"{ROUTER}._apply_expert_bias",
    before="0.20",
    reason="It lays a padding mask along the experts instead of the tokens.",
)
def count_for_bias(
    original: Original, router: Any, routing_map: Tensor, padding_mask: Tensor | None = None
) -> None:
    if padding_mask is not None and router.enable_expert_bias:
        routing_map = routing_map & ~padding_mask.reshape(-1, 1)
    original(router, routing_map)


@cache
def _warn_of_new_scale(ranks: int) -> None:
    environment.warn_once_per_job(
        "mindspeed-tp gives the router's losses the weight that they have on one rank. With a "
        f"per-token loss, stock Megatron 0.16 would divide it by {ranks}, which is TP x CP."
    )


def _scales_by_ranks() -> bool:
    """Whether a per-token loss is multiplied by the number of ranks, as well as by one's tokens."""
    return choice.megatron_release() >= (0, 17)


def _sum(own: Tensor | int, like: Tensor, group: dist.ProcessGroup) -> Tensor:
    total = like.new_zeros(1, dtype=torch.float32) + own
    dist.all_reduce(total, group=group)
    return total[0]
