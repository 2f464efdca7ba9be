"""Replaces the options of the token dispatch that change only speed, where they cannot hold."""

from __future__ import annotations

from megatron.core.transformer import MegatronModule, TransformerConfig
from megatron.core.transformer.moe import fused_a2a

from mindspeed_tp.collectives import forward_context
from mindspeed_tp.environment import warn_without_repeating
from mindspeed_tp.layers.sharded import config_with
from mindspeed_tp.layers.state import decision_of
from mindspeed_tp.layout import Split
from mindspeed_tp_patches.engine import Call, patch, versions
from mindspeed_tp_patches.shards.mappings import uneven


def replace_deepep_if_it_cannot_run(config: TransformerConfig, counts: Split | None) -> None:
    """`counts` has each rank's number of experts, if those differ."""
    backend = getattr(config, "moe_flex_dispatcher_backend", "deepep")
    if (config.moe_token_dispatcher_type, backend) != ("flex", "deepep"):
        return
    ranks = config.expert_tensor_parallel_size * config.expert_model_parallel_size
    if counts:
        reason = f"needs equally many experts on all ranks, which have {counts.sizes}"
    elif not fused_a2a.HAVE_DEEP_EP:
        reason = "is not installed"
    elif not _deepep_takes(ranks):
        reason = f"takes no group of {ranks} ranks"
    else:
        return
    config.moe_token_dispatcher_type, config.moe_enable_deepep = "alltoall", False
    warn_without_repeating(
        f"mindspeed-tp replaces the flex dispatcher by alltoall, since DeepEP {reason}."
    )


def _deepep_takes(ranks: int) -> bool:
    """Asks DeepEP itself, since each of its releases takes other sizes."""
    try:
        fused_a2a.Buffer.get_dispatch_config(ranks)
    except AssertionError:
        return False
    return True


def allow_uneven_tokens(layer: MegatronModule, tokens: Split) -> None:
    """Lets the dispatcher exchange its sizes, since each rank's capacity follows from its tokens.

    The router still fills each expert's capacity, so the results stay the same.
    """
    if getattr(layer.token_dispatcher, "drop_and_pad", False):
        layer.token_dispatcher.drop_and_pad = False
        warn_without_repeating(
            "mindspeed-tp exchanges the experts' token counts despite "
            f"moe_pad_expert_input_to_capacity, since the ranks have {tokens.sizes} tokens."
        )


@patch(
    "megatron.core.transformer.moe.moe_utils:skip_routed_expert_padding",
    releases=versions.EXPERTS_TRUST_ROUTER_PADDING,
    part="MoE",
    reason="The router cannot pad on a rank with few tokens, or for experts that do not divide.",
)
def skip_padding(call: Call, config: TransformerConfig) -> bool:
    """The experts then check the counts themselves, which costs nothing where those are padded."""
    if not config.moe_router_padding_for_quantization:
        return call()
    context = forward_context.current()
    is_stocks = context.model is not None and not decision_of(context.model)
    if not is_stocks or uneven(context.sequence) or context.has_no_token:
        return call(config=config_with(config, moe_router_padding_for_quantization=False))
    return call()
