"""Transformer Engine's CUDA graphs, which capture each layer by itself, outside any model's pass.

A captured layer must not wait for the device, so it cannot exchange sizes or read a mask. The
capture therefore gets the sequence's split and no mask, and each replay checks that both hold.
"""

from __future__ import annotations

from typing import Any

import torch
from megatron.core.transformer.moe.moe_layer import MoELayer
from megatron.core.utils import unwrap_model
from torch import Tensor
from torch.distributed import ProcessGroup

from mindspeed_tp.collectives import forward_context, sequence
from mindspeed_tp.collectives.context_parallel import own_positions
from mindspeed_tp.layers.mask_rules import is_causal
from mindspeed_tp.layers.state import state_of
from mindspeed_tp.layout import refusals
from mindspeed_tp.layout.reasons import Reasons
from mindspeed_tp.ops.attention.masks import CAUSAL, Grid, own_rows
from mindspeed_tp.ops.pass_cache import cached_for
from mindspeed_tp_patches.engine import Call, patch
from mindspeed_tp_patches.policy import modules
from mindspeed_tp_patches.shards.mappings import uneven

TRANSFORMER = "megatron.core.transformer"
#: Each of these classes has a place since 0.21, and one before.
ANY_LAYER = (
    "megatron.core.extensions.te_cuda_graphs:TECudaGraphMixin",
    f"{TRANSFORMER}.module:GraphableMegatronModule",
)
TRANSFORMER_LAYER = (
    f"{TRANSFORMER}.transformer_layer_mixins:TECudaGraphTransformerLayerMixin",
    f"{TRANSFORMER}.transformer_layer:TransformerLayer",
)
MASK = "Reading a mask is a host sync, and it sizes a missing one for equal rows."


@patch(
    f"{TRANSFORMER}.cuda_graphs:TECudaGraphHelper.create_cudagraphs",
    with_te=True,
    reason="It calls the layers outside the model, which would tell them the sequence's split.",
)
def capture(call: Call, helper: Any) -> None:
    chunks = unwrap_model(list(helper.model))
    split, config = None, helper.config
    if config.sequence_parallel:
        length = helper.seq_length // config.context_parallel_size
        split = sequence.split_of_length(length, _tp_group(chunks[0]))
    if not (uneven(split) or modules.decision_in(*chunks)):
        return call()
    if split and 0 in split.sizes:
        raise refusals.refusal("few_tokens", Reasons.of_sequence(split.total, split.ranks))
    context = forward_context.new_for(chunks[0])._replace(sequence=split, given_length=None)
    for layer in helper.flattened_callables:
        # The graphs go on reading the tensors that the warm-up leaves in the context's cache.
        state_of(layer).captured = context
        if experts := modules.first_in(layer, MoELayer):
            state_of(experts).captured = context
    with forward_context.within(context):
        return call()


@patch(
    *(f"{each}.get_layer_static_inputs" for each in ANY_LAYER),
    with_te=True,
    reason="It gives each rank the length over the TP size.",
)
def static_rows(call: Call, layer: Any) -> dict[str, Tensor]:
    context = forward_context.current()
    if context.model is None or not (split := uneven(context.sequence)):
        return call()
    own = split.sizes[_tp_group(context.model).rank()]
    return call(seq_length=own * split.ranks * layer.config.context_parallel_size)


@patch(
    *(f"{each}.get_layer_static_inputs" for each in TRANSFORMER_LAYER), with_te=True, reason=MASK
)
def static_mask(call: Call, layer: Any) -> dict[str, Tensor]:
    inputs = call()
    if state_of(layer).captured:
        inputs.pop("attention_mask", None)
    return inputs


@patch(
    *(f"{each}._get_te_cuda_graph_replay_args" for each in TRANSFORMER_LAYER),
    with_te=True,
    reason=MASK,
)
def replay_arguments(call: Call, layer: Any) -> tuple:
    if (captured := state_of(layer).captured) is None:
        return call()
    split, found = captured.sequence, forward_context.current().sequence
    if split and found and found != split:
        raise ValueError(
            f"The CUDA graphs were captured for {split.total} tokens, but this microbatch has "
            f"{found.total}. Pad all microbatches to one length, or turn CUDA graphs off."
        )
    options = dict(call.kwargs)
    mask = options.pop("attention_mask", None)
    if mask is not None and not _is_implied(mask, layer):
        raise ValueError(
            "With uneven shards, a CUDA graph of attention takes no mask but the causal one. "
            "Leave attention out of the graphs, or turn them off."
        )
    return call.original(*call.args, **options)


def _is_implied(mask: Tensor, layer: Any) -> bool:
    """Whether `mask` hides just what the layer's causal type hides by itself."""
    keys, peers = mask.size(-1), layer.pg_collection.cp

    def is_the_future() -> bool:
        grid = Grid(own_positions(keys, peers) if peers.size() > 1 else (range(keys),), keys)
        return bool(torch.all(own_rows(mask, grid) == grid.outside(CAUSAL, mask.device)))

    is_causal_type = is_causal(layer.self_attention.attn_mask_type)
    return is_causal_type and cached_for([mask], "is the future", is_the_future)


def _tp_group(model: Any) -> ProcessGroup:
    """Looks inside the model, since neither a user's wrapper nor a Mamba layer knows its groups."""
    return next(each.pg_collection.tp for each in model.modules() if hasattr(each, "pg_collection"))
