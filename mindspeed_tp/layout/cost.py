"""What a layout costs each rank, in multiply-adds per token of the forward pass."""

from __future__ import annotations

from typing import NamedTuple

from mindspeed_tp.layout import axes
from mindspeed_tp.layout.mixers import Mixer, MixerLayout
from mindspeed_tp.layout.model import Experts, ModelLayout, ModelShape
from mindspeed_tp.layout.split import Split

#: The sequence length that layouts are planned for. Changing it changes layouts.
REFERENCE_LENGTH = 2048

#: A bf16 weight, and its gradient, master copy and two Adam moments in float32.
BYTES_PER_PARAMETER = 18


def head_cost(shape: ModelShape) -> int:
    """Returns the cost of a query head: its two projections, and its two causal attention GEMMs.

    An output gate is not counted, since that would change the layouts of existing checkpoints.
    """
    return shape.head_size * (2 * shape.hidden + REFERENCE_LENGTH)


def kv_cost(shape: ModelShape) -> int:
    return 2 * shape.head_size * shape.hidden


def of_mixer(mixer: Mixer, hidden: int) -> tuple[int, int]:
    """Returns the cost of a head, with its projections and its recurrence, and that of a group."""
    projections = (3 * mixer.head_size + mixer.scalars) * hidden
    return projections + recurrence(mixer), 2 * mixer.state_size * hidden


def recurrence(mixer: Mixer) -> int:
    """Returns the cost of one head's recurrence, which is a few products with its state."""
    return 4 * mixer.head_size * mixer.state_size


def ffn_column_cost(shape: ModelShape) -> int:
    return (3 if shape.gated else 2) * shape.hidden


def expert_column_cost(shape: ModelShape) -> int:
    return (3 if shape.gated else 2) * shape.expert_input


def attention_inputs(shape: ModelShape) -> tuple[int, ...]:
    """Returns the width that is not split, for each attention linear that is split by head."""
    if latent := shape.latent:
        key_value = latent.key_value_down - latent.rotary_key
        return latent.query_down or shape.hidden, key_value, shape.hidden
    return shape.hidden, shape.hidden


def projections(layout: ModelLayout) -> tuple[int, ...]:
    """Returns each rank's cost in the linears before and after core attention."""
    splits = layout.attention_widths().values()
    linears = list(zip(attention_inputs(layout.shape), splits, strict=True))
    return tuple(sum(n * split.sizes[rank] for n, split in linears) for rank in range(layout.ranks))


def down_projections(shape: ModelShape) -> int:
    """Returns the cost of latent attention's down-projections, which each rank has whole."""
    latent = shape.latent
    return shape.hidden * ((latent.query_down or 0) + latent.key_value_down) if latent else 0


def router(shape: ModelShape) -> int:
    """Returns the cost of the MoE router and any latent projections, which each rank has whole."""
    experts = shape.experts
    return shape.hidden * (experts.number + 2 * (experts.latent_size or 0)) if experts else 0


def _mixers_weights(layout: MixerLayout, hidden: int) -> Split:
    sizes = zip(layout.in_proj.sizes, layout.inner.sizes, layout.shared.sizes, strict=True)
    width = layout.mixer.convolution
    return Split(
        tuple(hidden * (n + inner) + width * (inner + 2 * shared) for n, inner, shared in sizes)
    )


class WeightCounts(NamedTuple):
    """The number of weights per rank in each block. Each weight costs a token one multiply-add."""

    attention: Split
    mlp: Split
    shared_experts: Split
    #: The weights of one expert, over the experts' own tensor-parallel group.
    expert: Split
    vocabulary: Split
    #: The projections and the convolution of each kind of mixer, by its axis.
    mixers: dict[str, Split]
    mtp_projection: Split

    @classmethod
    def of_layout(cls, layout: ModelLayout) -> WeightCounts:
        nothing, column = Split((0,) * layout.ranks), ffn_column_cost(layout.shape)
        hidden = layout.shape.hidden
        return cls(
            attention=Split(projections(layout)),
            mlp=layout[axes.FFN].scaled(column),
            shared_experts=layout.splits.get(axes.SHARED_EXPERT_WIDTH, nothing).scaled(column),
            expert=layout.splits.get(axes.EXPERT_WIDTH, nothing).scaled(
                expert_column_cost(layout.shape)
            ),
            vocabulary=layout.splits.get(axes.VOCABULARY, nothing).scaled(hidden),
            mixers={axis: _mixers_weights(each, hidden) for axis, each in layout.mixers.items()},
            mtp_projection=layout.splits.get(axes.MTP, nothing).scaled(2 * hidden),
        )

    @classmethod
    def of_stock(cls, shape: ModelShape, ranks: int) -> WeightCounts:
        """Returns the counts for stock's equal shards."""
        features = [shape.heads * width for width in shape.widths_per_head]
        if not shape.latent:
            features.insert(0, shape.qkv_rows)
        attention = sum(a * b for a, b in zip(attention_inputs(shape), features, strict=True))
        experts, column = shape.experts or Experts(0, ranks), ffn_column_cost(shape)
        return cls(
            attention=Split.balanced(attention, ranks),
            mlp=Split.balanced(shape.ffn * column, ranks),
            shared_experts=Split.balanced((experts.shared_width or 0) * column, ranks),
            expert=Split.balanced(experts.width * expert_column_cost(shape), experts.ranks),
            vocabulary=Split.balanced((shape.vocabulary or 0) * shape.hidden, ranks),
            mixers={
                each.axis: Split.balanced(
                    _mixers_weights(MixerLayout.equal(each, 1), shape.hidden).total, ranks
                )
                for each in shape.mixers
            },
            mtp_projection=Split.balanced(2 * shape.hidden**2 * shape.mtp, ranks),
        )
