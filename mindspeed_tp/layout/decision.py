"""Which layers a model gets. Training, `plan`, `demo` and the refusals all ask here."""

from __future__ import annotations

from dataclasses import dataclass, replace

from mindspeed_tp.layout.alternatives import round_up
from mindspeed_tp.layout.model import ModelLayout, ModelShape
from mindspeed_tp.layout.planner import plan
from mindspeed_tp.layout.reasons import Cause, Reason
from mindspeed_tp.layout.refusals import refusal
from mindspeed_tp.layout.wishes import Wishes


@dataclass(frozen=True)
class Stock:
    """Megatron's own layers, and its equal shards."""

    #: As it is built, since stock may pad the vocabulary.
    shape: ModelShape


@dataclass(frozen=True)
class Unaligned:
    layout: ModelLayout
    cause: Cause

    @property
    def shape(self) -> ModelShape:
        return self.layout.shape


def decide(shape: ModelShape, ranks: int, wishes: Wishes) -> Stock | Unaligned:
    """It depends on nothing else. Raises if the unaligned layers are needed, but cannot serve."""
    on_stock = stock_shape(shape, ranks, wishes)
    reasons = [Reason(size) for size in on_stock.uneven_sizes(ranks)]
    if shape.output_gate and shape.groups % ranks and not wishes.stock_cuts_gates:
        reasons.append(Reason(f"gated KV groups {shape.groups}"))
    if wishes.sequence and wishes.sequence % ranks:
        reasons.append(Reason.of_sequence(wishes.sequence))
    reasons += wishes.required
    if not wishes.refused:
        reasons += wishes.preferred
    if not reasons:
        return Stock(on_stock)
    cause = Cause(tuple(dict.fromkeys(reasons)), ranks)
    layout = plan(shape, ranks, wishes.even_logits)
    if wishes.refused:
        raise refusal(wishes.refused.key, cause, wishes.refused.text)
    return Unaligned(layout, cause)


def stock_shape(shape: ModelShape, ranks: int, wishes: Wishes) -> ModelShape:
    if wishes.vocabulary_multiple is None or shape.vocabulary is None:
        return shape
    return replace(shape, vocabulary=round_up(shape.vocabulary, wishes.vocabulary_multiple * ranks))
