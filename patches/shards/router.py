"""Corrects the router's losses and its replay, which assume equally many tokens on all ranks."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from mindspeed_tp.collectives import forward_context, sequence
from mindspeed_tp.collectives.sizes import sum_on_device
from mindspeed_tp_patches.engine import Call, patch, versions
from mindspeed_tp_patches.shards.mappings import uneven
from mindspeed_tp_patches.upstream_fixes.experts import average_logged_z_loss

if TYPE_CHECKING:
    from megatron.core.transformer.moe.router import TopKRouter

ROUTER = "megatron.core.transformer.moe.router:TopKRouter"
UTILS = "megatron.core.transformer.moe.moe_utils"


@patch(f"{ROUTER}.routing", part="MoE", reason="Its losses need to know how the tokens are split.")
def route(call: Call, router: TopKRouter, logits: Tensor) -> object:
    split = None
    if router.config.sequence_parallel and router.training:
        split = sequence.uneven_split_of_local(logits, router.tp_group)
    with forward_context.within(sequence.context_with(split)._replace(own_tokens=len(logits))):
        return call()


@patch(
    f"{UTILS}:get_tokens_per_expert_and_token_count",
    part="MoE",
    reason="It assumes equally many tokens on all ranks.",
)
def count(call: Call, routing_map: Tensor, topk: int, with_padding_mask: bool) -> tuple:
    per_expert, own, total = call()
    context = forward_context.current()
    if with_padding_mask and versions.ROUTER_COUNTS_AFTER_SUMMING.hold():
        own = routing_map.sum() / topk
    elif not with_padding_mask and (split := uneven(context.sequence)):
        # An integer, as in stock: TE's fused loss would wait for a tensor, or reject it.
        total = total // (context.own_tokens * split.ranks) * split.total
    return per_expert, own, total


@patch(
    f"{ROUTER}.apply_z_loss",
    part="MoE",
    reason="It averages the ranks' means, whatever their counts, or logs one rank's.",
)
def weigh_z_loss(call: Call, router: TopKRouter, padding_mask: Tensor | None = None) -> Tensor:
    ranks = router.tp_cp_group.size()
    active = router.config.moe_z_loss_coeff is not None and router.training
    if not (active and torch.is_grad_enabled()) or router.tp_dp_cp_group.size() == 1:
        return call()
    in_log = in_gradient = _tokens_over_mean(router, padding_mask)
    if router.calculate_per_token_loss:  # Stock then weighs the gradient by this rank's tokens.
        in_gradient = 1 if versions.ROUTER_SCALES_BY_RANKS.hold() else ranks
    is_plain = not torch.is_tensor(in_log) and in_log == in_gradient == 1
    with forward_context.changed(z_loss_factors=None if is_plain else (in_log, in_gradient)):
        logits = call()
    average_logged_z_loss(router)
    return logits


def _tokens_over_mean(router: TopKRouter, padding_mask: Tensor | None) -> Tensor | float:
    """Returns this rank's number of tokens, divided by the mean over all ranks."""
    if router.tp_cp_group.size() == 1:
        return 1
    if padding_mask is not None:
        own, group = (~padding_mask).sum(), router.tp_cp_group
        return own * group.size() / sum_on_device(own, padding_mask, group).clamp(min=1)
    if split := uneven(forward_context.current().sequence):
        return split.sizes[router.tp_group.rank()] * split.ranks / split.total
    return 1


@patch(f"{UTILS}:z_loss_func", part="MoE", reason="It is a mean over one rank's tokens.")
def z_loss(call: Call) -> Tensor:
    """Scales the loss's value, which is logged, and its gradient by separate factors."""
    loss, factors = call(), forward_context.current().z_loss_factors
    if factors is None:
        return loss
    in_log, in_gradient = factors
    return in_log * loss.detach() + in_gradient * (loss - loss.detach())


@patch(
    "megatron.core.transformer.moe.router_replay:RouterReplay.get_replay_topk",
    part="MoE",
    reason="A rank with no token has a row of padding, which is neither recorded nor replayed.",
)
def replay(
    call: Call,
    _: object,
    scores: Tensor,
    topk: int,
    num_groups: int | None,
    group_topk: int | None,
    default_compute_topk: Callable[..., tuple[Tensor, Tensor]],
) -> tuple[Tensor, Tensor]:
    if not forward_context.current().has_no_token:
        return call()
    probs, indices = default_compute_topk(scores, topk, num_groups, group_topk)
    call(scores=scores[:0], default_compute_topk=lambda *_, **__: (probs[:0], indices[:0]))
    return probs, indices
