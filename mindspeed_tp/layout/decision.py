"""Which layers a model gets. Training, `plan`, `demo` and the refusals all ask here."""

from __future__ import annotations

from dataclasses import dataclass, replace

from mindspeed_tp.errors import UnsupportedError
from mindspeed_tp.layout.alternatives import round_up
from mindspeed_tp.layout.model import ModelLayout, ModelShape
from mindspeed_tp.layout.options import FORCED, UNALIGNED_FLAG, Options, Part
from mindspeed_tp.layout.planner import plan
from mindspeed_tp.layout.reasons import Reason, Reasons
from mindspeed_tp.layout.refusals import refusal


@dataclass(frozen=True)
class Stock:
    """Megatron's own layers, and its equal shards."""

    #: As it is built, since stock may pad the vocabulary.
    shape: ModelShape


@dataclass(frozen=True)
class Unaligned:
    layout: ModelLayout
    reasons: Reasons
    #: What FP8 needs each width to be a multiple of.
    unit: int = 1

    @property
    def keeps_te(self) -> bool:
        """Whether Transformer Engine's layers stay, where a spec has them."""
        return not {FORCED, UNALIGNED_FLAG}.intersection(self.reasons.items)

    @property
    def shape(self) -> ModelShape:
        return self.layout.shape


def decide(shape: ModelShape, ranks: int, options: Options) -> Stock | Unaligned:
    """It depends on nothing else. Raises if the unaligned layers are needed, but cannot serve."""
    on_stock = stock_shape(shape, ranks, options)
    reasons = _sizes_that_stock_cannot_split(_in_use(on_stock, ranks, options), ranks, options)
    if options.sequence and options.sequence % ranks:
        reasons.append(Reason.of_sequence(options.sequence))
    reasons += options.required
    if not options.refused:
        reasons += options.preferred
    if not reasons:
        return Stock(on_stock)
    found = Reasons(tuple(dict.fromkeys(reasons)), ranks)
    if options.refused:
        plan(shape, ranks)  # A shape that cannot be split comes first.
        raise refusal(options.refused.key, found, options.refused.text)
    layout = plan_in_units(shape, ranks, options.unit)
    return Unaligned(layout, found, options.unit)


def _in_use(shape: ModelShape, ranks: int, options: Options) -> ModelShape:
    """`shape`, with a size that divides in place of each that no layer uses."""
    unused, dividing = options.unused, ranks * options.unit
    if Part.HEADS in unused:
        shape = replace(shape, heads=ranks, groups=ranks, head_size=options.unit, latent=None)
    return replace(
        shape,
        ffn=dividing if Part.FFN in unused else shape.ffn,
        experts=None if Part.EXPERTS in unused else shape.experts,
        mtp=shape.mtp and Part.MTP not in unused,
    )


def _sizes_that_stock_cannot_split(shape: ModelShape, ranks: int, options: Options) -> list[Reason]:
    reasons = [Reason(size) for size in shape.uneven_sizes(ranks)]
    if shape.groups % ranks and not options.stock_shares_groups:
        reasons.append(Reason(f"{shape.groups} KV groups"))
    is_gate_cut = options.stock_cuts_gates or Part.GATE in options.unused
    if shape.output_gate and shape.groups % ranks and not is_gate_cut:
        reasons.append(Reason(f"gated KV groups {shape.groups}"))
    if shape.experts and shape.experts.number % shape.experts.parallel:
        reasons.append(Reason.of_experts(shape.experts.number, shape.experts.parallel))
    if not reasons and options.unit > 1:
        reasons += map(Reason, _stock_widths_off_unit(shape, ranks, options.unit))
    return reasons


def plan_in_units(shape: ModelShape, ranks: int, unit: int = 1) -> ModelLayout:
    """Raises if some width cannot be a multiple of `unit`."""
    layout = plan(shape, ranks, unit)
    if misfit := _misfit(layout, unit):
        raise _fp8_refusal(shape, ranks, unit, misfit)
    return layout


def stock_shape(shape: ModelShape, ranks: int, options: Options) -> ModelShape:
    if options.vocabulary_multiple is None or shape.vocabulary is None:
        return shape
    return replace(
        shape, vocabulary=round_up(shape.vocabulary, options.vocabulary_multiple * ranks)
    )


def _stock_widths_off_unit(shape: ModelShape, ranks: int, unit: int) -> list[str]:
    return [
        f"equal FP8 shards of {split.total // split.ranks} in {name}"
        for name, split in plan(shape, ranks).layer_widths().items()
        if split.total % (unit * split.ranks)
    ]


def _misfit(layout: ModelLayout, unit: int) -> str | None:
    """The first width that is no multiple of `unit`, in words."""
    whole = {"the hidden size": layout.shape.hidden}
    if latent := layout.shape.latent:
        whole["the compressed query"] = latent.query_down or 0
        whole["the compressed key and value, with the rotary key,"] = latent.key_value_down
    for name, width in whole.items():
        if width % unit:
            return f"{name} is {width}"
    for name, split in layout.layer_widths().items():
        if any(size % unit for size in split.sizes):
            return f"the best split of {name} on {split.ranks} ranks is {split.sizes}"
    return None


def _fp8_refusal(shape: ModelShape, ranks: int, unit: int, misfit: str) -> UnsupportedError:
    def fits(size: int) -> bool:
        experts = shape.experts
        if experts and experts.ranks == ranks:  # By default they follow the TP size.
            experts = experts._replace(ranks=size)
        try:
            return not _misfit(plan(replace(shape, experts=experts), size, unit=unit), unit)
        except UnsupportedError:
            return False

    sides = range(ranks - 1, 0, -1), range(ranks + 1, min(shape.heads, 2 * ranks) + 1)
    nearest = [str(size) for side in sides if (size := next(filter(fits, side), None))]
    hint = "No tensor-parallel size near this one helps: change that width"
    if nearest:
        hint = f"Use a tensor-parallel size of {' or '.join(nearest)}"
    return UnsupportedError(
        f"FP8 needs every width in a layer to be a multiple of {unit}, but {misfit}. "
        f"{hint}, or turn FP8 off."
    )
