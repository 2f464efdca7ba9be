"""Each device's work in a step, in multiply-adds per token of the forward pass."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from operator import truediv

from mindspeed_tp.layout import cost, load_balancing
from mindspeed_tp.layout.cost import WeightCounts
from mindspeed_tp.layout.model import ModelLayout, ModelShape
from mindspeed_tp.layout.patterns import ATTENTION, EXPERTS, MLP, OF_MIXERS
from mindspeed_tp.layout.step import Step, places


@dataclass(frozen=True)
class Work:
    """For each block of a model, each device's work. Every block ends in a collective."""

    blocks: dict[str, tuple[float, ...]]
    #: Each device's speed, as a fraction of the fastest one's.
    speeds: tuple[float, ...]

    @property
    def per_rank(self) -> list[float]:
        return [sum(shares) for shares in zip(*self.blocks.values(), strict=True)]

    @property
    def total(self) -> float:
        return sum(self.per_rank)

    @property
    def critical_path(self) -> float:
        """The time of a step: each block takes as long as its slowest rank."""
        return sum(max(map(truediv, each, self.speeds)) for each in self.blocks.values())

    def device_use(self, useful: float) -> float:
        """Returns the fraction of the devices' time that goes into `useful` work."""
        return useful / (self.critical_path * sum(self.speeds))


def of_layout(layout: ModelLayout, step: Step, balancing_cost: load_balancing.Cost | None) -> Work:
    """Returns the work of the unaligned layers. `balancing_cost=None` turns balancing off."""
    call = step.attention(layout)
    loads = load_balancing.loads(call, load_balancing.tasks_for(call, balancing_cost))
    attention = [load / (step.length * step.batch) for load in loads]
    heads = {axis: each.heads.sizes for axis, each in layout.mixers.items()}
    return _with_other_blocks(attention, heads, WeightCounts.of_layout(layout), layout.shape, step)


def of_stock(shape: ModelShape, ranks: int, step: Step) -> Work:
    """Returns the work in equal shards. Its total is the useful work, even if sizes are uneven."""
    weights = WeightCounts.of_stock(shape, ranks)
    core = shape.heads * sum(shape.key_and_value_size) * (step.length + 1) / 2
    attention = [(weights.attention.total + core) / ranks] * ranks
    heads = {each.axis: [each.heads / ranks] * ranks for each in shape.mixers}
    return _with_other_blocks(attention, heads, weights, shape, step)


def _with_other_blocks(
    attention: Sequence[float],
    mixers_heads: Mapping[str, Sequence[float]],
    weights: WeightCounts,
    shape: ModelShape,
    step: Step,
) -> Work:
    ranks, expert_layers = len(attention), step.blocks(EXPERTS)
    devices = places(shape, ranks)
    down, router = cost.down_projections(shape) / ranks, cost.router(shape) / ranks
    attention_layers, dense_layers = step.blocks(ATTENTION), step.blocks(MLP)
    blocks = {
        "attention": tuple(attention_layers * (attention[each.tp] + down) for each in devices),
        "mlp": tuple(
            dense_layers * weights.mlp.sizes[each.tp]
            + expert_layers * (weights.shared_experts.sizes[each.tp] + router)
            for each in devices
        ),
    }
    for mixer in shape.mixers:
        layers, heads = step.blocks(OF_MIXERS[mixer.axis]), mixers_heads[mixer.axis]
        projections = weights.mixers[mixer.axis].sizes
        blocks[mixer.name] = tuple(
            layers * (projections[each.tp] + heads[each.tp] * cost.recurrence(mixer))
            for each in devices
        )
    if step.mtp_layers:
        projection = weights.mtp_projection.scaled(step.mtp_layers)
        blocks["mtp"] = tuple(projection.sizes[each.tp] for each in devices)
    if experts := shape.experts:
        # The experts serve all devices of their groups, and the router favours none of them.
        visits = step.top_k / experts.number * experts.ranks * experts.parallel / ranks
        counts, widths = experts.counts.sizes, weights.expert.sizes
        blocks["experts"] = tuple(
            expert_layers * visits * counts[each.ep] * widths[each.expert_tp] for each in devices
        )
    if shape.vocabulary:
        logits = weights.vocabulary.scaled(1 + step.mtp_layers)
        blocks["output"] = tuple(logits.sizes[each.tp] for each in devices)
    speeds = shape.speeds_on(ranks) or (1,) * ranks
    return Work(blocks, tuple(speeds[each.tp] / max(speeds) for each in devices))
