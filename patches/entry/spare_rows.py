"""Pads an uneven sequence once for a whole block, so that its collectives need not.

The last rank gets spare rows of zeros, which end the sequence. Causal attention hides them from
all tokens, and they are dropped after the block, so their gradient is exactly zero. A mixture of
experts leaves them out (`shards/moe.py`), and FP8 never sees their values (`shards/te_layers.py`).

A block runs the same collectives, of the same sizes, whether it pads here or in each of them. So a
rank whose block has a user's hook, which must see only true tokens, can decide by itself.
"""

from __future__ import annotations

import dataclasses
from copy import copy
from typing import Any

import torch
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.transformer_block import TransformerBlock
from torch import Tensor
from torch.nn import Module

from mindspeed_tp.backends.from_host import to_device
from mindspeed_tp.collectives import forward_context, sequence
from mindspeed_tp.collectives.strategies import Padded, strategy_for
from mindspeed_tp.layers.attention import records_logits
from mindspeed_tp.layers.linear import gemm_is_patched
from mindspeed_tp.layers.parameters import weight_spec
from mindspeed_tp.layers.state import decision_of
from mindspeed_tp.layout import Split, fp8
from mindspeed_tp.layout.refusals import SPARSE_ATTENTION
from mindspeed_tp.ops import module_tree, user_code
from mindspeed_tp.ops.attention.document_mask import DocumentMask, with_longer_last
from mindspeed_tp.ops.attention.masks import CAUSAL, Grid
from mindspeed_tp.ops.padding import with_rows
from mindspeed_tp.ops.pass_cache import on_host, remember_on_host
from mindspeed_tp_patches.engine import Call, patch
from mindspeed_tp_patches.entry.passes import BLOCK

_BOUNDS = ("cu_seqlens_q", "cu_seqlens_kv", "cu_seqlens_q_padded", "cu_seqlens_kv_padded")
#: A module's `attn_mask_type`, if it has none, in Megatron and in Transformer Engine.
_CAUSAL = (None, AttnMaskType.causal, "causal")
_DOWN_PROJECTIONS = ("linear_q_down_proj", "linear_kv_down_proj")
_LONGEST = ("max_seqlen_q", "max_seqlen_kv")


class _CannotPad(Exception):
    """An argument of the block has no form that describes the spare rows."""


@patch(f"{BLOCK}.forward", reason="Each of its collectives would pad an uneven sequence again.")
def pad_once(call: Call, block: TransformerBlock, hidden_states: Tensor) -> Tensor:
    group = block.pg_collection.tp
    split = sequence.known_split(group) if block.config.sequence_parallel else None
    if split is None or split.even:
        return call()
    rows = hidden_states if block.pre_process else block.input_tensor
    if not _suits(call, block, rows, split):
        return call()
    try:
        changes = _padded_arguments(call, split, rows.size(1))
    except _CannotPad:
        return call()

    padded, received = with_rows(rows, split.largest), block.input_tensor
    even = Split((split.largest,) * split.ranks)
    block.input_tensor = received if block.pre_process else padded
    context = sequence.context_with(even)._replace(unpadded=split, own_tokens=len(rows))
    try:
        with forward_context.within(context):
            output = call(hidden_states=padded, **changes)
    finally:
        block.input_tensor = received
    # A pipeline frees what it has sent, which must therefore not be a view.
    return output if len(output) == len(rows) else output[: len(rows)].clone()


def _suits(call: Call, block: TransformerBlock, rows: object, split: Split) -> bool:
    """Whether spare rows at the end save work in this block, and can change nothing."""
    config, group = block.config, block.pg_collection.tp
    if not isinstance(rows, Tensor) or len(rows) != split.sizes[group.rank()]:
        return False
    if min(split.sizes[:-1]) < split.largest or split.sizes[-1] == 0:
        return False
    if split != Split.of_sequence(split.total, split.ranks):  # A slow rank is meant to have few.
        return False
    units = fp8.units_of(config)
    if units and fp8.padded_rows(split.largest, rows.size(1), split.ranks, units) > split.largest:
        return False  # Each rank needs spare rows, so most would lie inside the sequence.
    if config.context_parallel_size > 1 or not _ends_at_its_query(config.window_size):
        return False
    has_indexer = getattr(config, "experimental_attention_variant", None) == SPARSE_ATTENTION
    if records_logits(config) or fp8.is_in_attention(config) or has_indexer:
        return False  # The spare rows' queries would count.
    if config.cuda_graph_impl != "none":  # The graphs are captured for the true rows.
        return False
    # For an input with no gradient, our GEMM skips a gather in backward that stock's makes.
    if torch.is_grad_enabled() and not rows.requires_grad:
        return False
    parts = module_tree.parts_of(block)
    sees_the_future = [part for part in parts if vars(part).get("attn_mask_type") not in _CAUSAL]
    return (
        (type(strategy_for(group, rows)) is Padded or _only_te_communicates(block, parts))
        and not sees_the_future
        and not gemm_is_patched(ColumnParallelLinear._forward_impl)
        and not user_code.is_user_code(call.original)
        and not module_tree.has_user_code(parts)
        and all(_keeps_features_whole(layer.self_attention, split.ranks) for layer in block.layers)
    )


def _only_te_communicates(block: TransformerBlock, parts: list[Module]) -> bool:
    """TE's linears need equal sizes on any backend. Ours follow the group's strategy."""
    local = ColumnParallelLinear, RowParallelLinear
    has_local_linears = any(issubclass(kind, local) for kind in set(map(type, parts)))
    return not (has_local_linears or block.config.multi_latent_attention)


def _keeps_features_whole(attention: Any, ranks: int) -> bool:
    """If not, ranks exchange the features of all rows, and would have to agree on the padding."""
    if any(map(weight_spec, filter(None, map(attention._modules.get, _DOWN_PROJECTIONS)))):
        return False
    if decision := decision_of(attention):
        sends_features = any(each.sends_features for each in decision.layout.mixers.values())
        return not (decision.layout.attention.splits_heads or sends_features)
    return hasattr(attention, "config") and attention.config.num_query_groups >= ranks


def _padded_arguments(call: Call, split: Split, batch: int) -> dict[str, object]:
    """Returns the arguments of the block that change for the padded sequence."""
    tokens, spare, changes = split.total, split.largest - split.sizes[-1], dict[str, object]()
    for name in sorted({*call.target.names[1:], *call.kwargs} - {"hidden_states", "padding_mask"}):
        value = call.argument(name, None)
        if value is None:
            continue
        if name == "rotary_pos_emb" and isinstance(value, Tensor):
            changes[name] = with_rows(value, len(value) + spare)
        elif name == "attention_mask":
            changes[name] = _padded_mask(value, batch, tokens, spare)
        elif name == "packed_seq_params":
            changes[name] = _padded_packing(value, tokens, spare)
        else:
            raise _CannotPad
    return changes


def _padded_mask(mask: object, batch: int, tokens: int, spare: int) -> Tensor | None:
    """Extends the data loader's mask. A plain causal one says no more than None does."""
    shapes = (batch, 1, tokens, tokens), (1, 1, tokens, tokens)
    if not isinstance(mask, Tensor) or mask.shape not in shapes:
        raise _CannotPad
    if DocumentMask.is_unread(mask) and len(mask) == batch:
        return DocumentMask(with_longer_last(mask.lengths, spare), mask.device)
    # This is a host sync. Our attention would otherwise spend it on reading the mask.
    future = Grid((range(tokens),), tokens).outside(CAUSAL, mask.device)
    if mask.dtype != torch.bool or not torch.equal(mask, future.expand_as(mask)):
        raise _CannotPad
    return None


def _padded_packing(packing: PackedSeqParams, tokens: int, spare: int) -> PackedSeqParams:
    """Adds the spare rows to the last document of a pack that has no padding of its own."""
    if not isinstance(packing, PackedSeqParams) or packing.qkv_format != "thd":
        raise _CannotPad
    fields = {each.name: getattr(packing, each.name) for each in dataclasses.fields(packing)}
    given = {name for name, value in fields.items() if value is not None and value is not False}
    bounds = {tuple(on_host(fields[name]).tolist()) for name in given.intersection(_BOUNDS)}
    if given - {"qkv_format", *_BOUNDS, *_LONGEST} or [each[-1] for each in bounds] != [tokens]:
        raise _CannotPad

    ends = on_host(packing.cu_seqlens_q).clone()
    ends[-1] += spare
    on_device, padded = to_device(ends, packing.cu_seqlens_q.device), copy(packing)
    remember_on_host(on_device, ends)
    for name in given.intersection(_BOUNDS):
        setattr(padded, name, on_device)
    for name in given.intersection(_LONGEST):
        setattr(padded, name, fields[name] + spare)
    return padded


def _ends_at_its_query(window: object) -> bool:
    """A framework may keep a plain number there, for classes of its own to read."""
    return not window or (isinstance(window, (tuple, list)) and window[1] == 0)
