"""The bytes that each device sends in a step, forward and backward, for each block of a model.

This is for bf16 with sequence parallelism, and for the padded collectives of NCCL and HCCL.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from mindspeed_tp.layout import cost, load_balancing
from mindspeed_tp.layout.head_groups import HeadGroupLayout
from mindspeed_tp.layout.heads import HeadLayout
from mindspeed_tp.layout.mixers import MixerLayout
from mindspeed_tp.layout.model import Experts, ModelLayout, ModelShape
from mindspeed_tp.layout.patterns import ATTENTION, EXPERTS, MLP, OF_MIXERS
from mindspeed_tp.layout.queries import overlap
from mindspeed_tp.layout.split import Split
from mindspeed_tp.layout.step import BF16_BYTES, Step, places

# Collectives per linear, forward and backward. A column-parallel one gathers its input twice.
_COLUMN, _ROW = 3, 2

Traffic = dict[str, list[int]]


def of_layout(
    layout: ModelLayout, step: Step, balancing_cost: load_balancing.Cost | None
) -> Traffic:
    """Returns the traffic of the unaligned layers. `balancing_cost=None` turns balancing off."""
    call = step.attention(layout)
    moved = load_balancing.bytes_moved(call, load_balancing.tasks_for(call, balancing_cost))
    per_feature = step.length * step.batch * BF16_BYTES
    for_heads = [a + per_feature * b for a, b in zip(moved, _for_heads(layout), strict=True)]
    blocks = _with_collectives(for_heads, layout.shape, step)
    for axis, each in layout.mixers.items():
        sent = _for_groups(each).scaled(step.blocks(OF_MIXERS[axis]) * per_feature).sizes
        by_device = enumerate(blocks[each.mixer.name])
        blocks[each.mixer.name] = [n + sent[device % layout.ranks] for device, n in by_device]
    return blocks


def of_stock(shape: ModelShape, ranks: int, step: Step) -> Traffic:
    # Where ranks share a KV group, they gather the whole QKV output, and scatter its gradient.
    features = 2 * (ranks - 1) * shape.qkv_rows // ranks if shape.groups < ranks else 0
    per_feature = step.length * step.batch * BF16_BYTES
    return _with_collectives([features * per_feature] * ranks, shape, step)


def _with_collectives(for_heads: Sequence[int], shape: ModelShape, step: Step) -> Traffic:
    ranks = len(for_heads)
    devices = places(shape, ranks)
    per_feature = (ranks - 1) * -(-step.length // ranks) * step.batch * BF16_BYTES
    pair = (_COLUMN + _ROW) * shape.hidden * per_feature
    *columns, row = cost.attention_inputs(shape)
    rotary_key = shape.latent.rotary_key if shape.latent else 0
    around_attention = (_COLUMN * sum(columns) + _ROW * (row + rotary_key)) * per_feature
    has_shared = shape.experts and shape.experts.shared_width
    layers, mlps = step.blocks(ATTENTION), step.blocks(MLP)
    mlps += step.blocks(EXPERTS) if has_shared else 0
    blocks = {
        "attention": [layers * (around_attention + for_heads[each.tp]) for each in devices],
        "mlp": [mlps * pair] * len(devices),
    }
    for mixer in shape.mixers:
        blocks[mixer.name] = [step.blocks(OF_MIXERS[mixer.axis]) * pair] * len(devices)
    if step.mtp_layers:  # Its projection's input is twice as wide. Its output is split anew.
        features = (2 * _COLUMN + _ROW) * shape.hidden
        blocks["mtp"] = [step.mtp_layers * features * per_feature] * len(devices)
    if experts := shape.experts:
        copies = step.length * step.batch / ranks * step.top_k
        per_copy = step.blocks(EXPERTS) * shape.expert_input * BF16_BYTES
        blocks["experts"] = [
            round(copies * per_copy * _trips(experts, each.ep)) for each in devices
        ]
    for_all_predictions = (1 + step.mtp_layers) * shape.hidden * per_feature
    blocks["embedding"] = [_ROW * for_all_predictions] * len(devices)
    blocks["output"] = [_COLUMN * for_all_predictions] * len(devices)
    return blocks


def _trips(experts: Experts, rank: int) -> float:
    """Returns how many token copies a device sends for each one that it routes."""
    own = experts.counts.sizes[rank] / experts.number
    to_experts, back = 1 - own, (experts.parallel - 1) * own
    gathered_and_scattered = 2 * (experts.ranks - 1) * experts.parallel * own
    return 2 * (to_experts + back + gathered_and_scattered)  # Gradients retrace each trip.


def _for_heads(layout: ModelLayout) -> list[int]:
    """Returns the features per token that each rank sends so that all get their Q, K and V."""
    heads = layout.attention
    if not isinstance(heads, HeadGroupLayout):
        sources = heads.kv_sources
        messages = (sources.count(rank) + (own is not None) for rank, own in enumerate(sources))
        return [2 * heads.head_size * count for count in messages]
    if not layout.shape.latent:
        return _assembled(heads.qkv_rows, heads.needed_rows)
    *inputs, _ = layout.attention_widths().values()
    query, key_value = (_of_whole_heads(heads, split) for split in inputs)
    return [a + b for a, b in zip(query, key_value, strict=True)]


def _for_groups(layout: MixerLayout) -> Split:
    """Returns the features per token that each rank sends so that all get their shared vectors."""
    groups = _assembled(layout.groups, lambda rank: [layout.groups_of(layout.heads.rows(rank))])
    return Split(tuple(groups)).scaled(2 * layout.mixer.state_size)


def _of_whole_heads(heads: HeadLayout, split: Split) -> list[int]:
    return _assembled(split, lambda rank: [heads.head_features(rank, split.total)])


def _assembled(split: Split, needed_by: Callable[[int], Sequence[range]]) -> list[int]:
    moved = [0] * split.ranks
    for reader in range(split.ranks):
        for run in needed_by(reader):
            for owner in split.owners(run):
                if owner != reader:
                    moved[owner] += len(overlap(run, split.rows(owner)))
                    moved[reader] += len(overlap(run, split.rows(owner)))
    return moved
