"""Decides which layers a model gets: stock's, or the unaligned ones."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from mindspeed_tp.errors import UnsupportedError
from mindspeed_tp.layout import axes
from mindspeed_tp.layout.alternatives import round_up
from mindspeed_tp.layout.model import ModelLayout, ModelShape
from mindspeed_tp.layout.options import (
    FORCED,
    GATE,
    UNALIGNED_FLAG,
    WEIGHTED,
    WEIGHTED_TOKENS,
    Options,
)
from mindspeed_tp.layout.planner import plan
from mindspeed_tp.layout.reasons import Reason, Reasons
from mindspeed_tp.layout.refusals import Conflict, Setting, refuse_all
from mindspeed_tp.layout.split import Split


@dataclass(frozen=True)
class Stock:
    """The decision for Megatron's own layers, with its equal shards."""

    #: The shape as it is built, since stock may pad the vocabulary.
    shape: ModelShape


@dataclass(frozen=True)
class Unaligned:
    """The decision for the unaligned layers."""

    layout: ModelLayout
    reasons: Reasons
    #: What FP8 needs each width to be a multiple of.
    unit: int = 1
    #: What it prefers: the side of a block that has one scale.
    block: int = 1
    #: Settings that only stock's layers implement. The axes that they need equal stay stock's.
    stock_settings: tuple[Setting, ...] = ()
    #: Settings that change only speed and cannot hold. Each says what replaces it.
    replaced: tuple[Conflict, ...] = ()

    def uses_unaligned(self, axis: str) -> bool:
        """Whether the layers along `axis` are unaligned ones, and not left to stock."""
        return not any(setting.needs_equal(axis) for setting in self.stock_settings)

    @property
    def keeps_te(self) -> bool:
        """Whether Transformer Engine's layers stay, where a spec has them."""
        return not {FORCED, UNALIGNED_FLAG}.intersection(self.reasons.items)

    @property
    def shape(self) -> ModelShape:
        return self.layout.shape


def decide(shape: ModelShape, ranks: int, options: Options) -> Stock | Unaligned:
    """Chooses the layers for `shape` on `ranks` tensor-parallel ranks, from its arguments alone.

    Raises `UnsupportedError` if it cannot be split, or if a setting needs an uneven axis equal.
    """
    on_stock = stock_shape(shape, ranks, options)
    reasons = _sizes_that_stock_cannot_split(_in_use(on_stock, ranks, options), ranks, options)
    if options.sequence and options.sequence % ranks:
        reasons.append(Reason.of_sequence(options.sequence))
    reasons += options.required
    if shape.speeds_on(ranks):
        reasons += [WEIGHTED, *[WEIGHTED_TOKENS] * options.weighs_tokens]
    if not options.refused:
        reasons += options.preferred
    if not reasons:
        return Stock(on_stock)
    reasons = list(dict.fromkeys(reasons))
    stock_settings, replaced, refused = list[Setting](), list[Conflict](), list[Conflict]()
    for setting in options.refused:
        if uneven := tuple(each for each in reasons if setting.needs_equal(each.axis)):
            conflicts = replaced if setting.instead else refused
            conflicts.append(Conflict(setting, Reasons(uneven, ranks)))
        elif not setting.needs_only_tokens:
            stock_settings.append(setting)
    if refused:
        plan(shape, ranks)  # A shape that cannot be split is reported first.
        refuse_all(refused)
    units = options.unit, 1 if stock_settings else options.block  # Stock's shards ignore blocks.
    layout, why = plan_in_units(shape, ranks, *units), Reasons(tuple(reasons), ranks)
    return Unaligned(layout, why, *units, tuple(stock_settings), tuple(replaced))


def _in_use(shape: ModelShape, ranks: int, options: Options) -> ModelShape:
    """Returns `shape` with a size that divides in place of each one that no layer uses."""
    unused, dividing = options.unused, ranks * options.unit
    if axes.HEADS in unused:
        shape = replace(shape, heads=ranks, groups=ranks, head_size=options.unit, latent=None)
    return replace(
        shape,
        ffn=dividing if axes.FFN in unused else shape.ffn,
        experts=None if axes.EXPERTS in unused else shape.experts,
        mtp=shape.mtp and axes.MTP not in unused,
        other_axes=tuple((axis, size) for axis, size in shape.other_axes if axis not in unused),
    )


def _sizes_that_stock_cannot_split(shape: ModelShape, ranks: int, options: Options) -> list[Reason]:
    reasons = shape.uneven_sizes(ranks)
    if shape.groups % ranks and not options.stock_shares_groups:
        reasons.append(Reason(f"{shape.groups} KV groups", axes.HEADS))
    is_gate_split = options.stock_splits_gates or GATE in options.unused
    if shape.output_gate and shape.groups % ranks and not is_gate_split:
        reasons.append(Reason(f"gated KV groups {shape.groups}", axes.HEADS))
    if (experts := shape.experts) and not experts.counts.even:
        text = f"{experts.number} experts at expert-parallel size {experts.parallel}"
        hint = "choose an expert-parallel size that divides the experts"
        reasons.append(Reason(text, axes.EXPERTS, hint))
    # With no other reason, or where some axes keep stock's layers, equal shards must suit FP8.
    if options.unit > 1 and (not reasons or options.refused):
        reasons += (
            Reason(f"equal FP8 shards of {split.total // split.ranks} in {name}", axis)
            for axis, name, split in _fp8_widths(plan(shape, ranks))
            if split.total % split.ranks == 0 and split.total // split.ranks % options.unit
        )
    return reasons


def _fp8_widths(layout: ModelLayout) -> Iterator[tuple[str, str, Split]]:
    """Yields the axis, a name and the split of each linear inside the layers, where FP8 applies."""
    for name, split in layout.attention_widths().items():
        yield axes.HEADS, name, split
    for axis, mixer in layout.mixers.items():
        yield axis, f"in_proj along {axis}", mixer.in_proj
        yield axis, f"out_proj along {axis}", mixer.inner
    for axis in (axes.FFN, axes.EXPERT_WIDTH, axes.SHARED_EXPERT_WIDTH, axes.MTP):
        if axis in layout.splits and (axis != axes.FFN or layout.shape.has_dense_mlp):
            yield axis, axis, layout[axis]


def plan_in_units(shape: ModelShape, ranks: int, unit: int = 1, block: int = 1) -> ModelLayout:
    """Plans a layout for FP8, and raises if some width cannot be a multiple of `unit`."""
    layout = plan(shape, ranks, unit, block)
    if misfit := _misfit(layout, unit):
        raise _fp8_refusal(shape, ranks, unit, misfit)
    return layout


def stock_shape(shape: ModelShape, ranks: int, options: Options) -> ModelShape:
    """Returns `shape` with the vocabulary padded as stock would pad it."""
    if options.vocabulary_multiple is None or shape.vocabulary is None:
        return shape
    return replace(
        shape, vocabulary=round_up(shape.vocabulary, options.vocabulary_multiple * ranks)
    )


def _misfit(layout: ModelLayout, unit: int) -> str | None:
    """Describes the first width that is no multiple of `unit`, for an error message."""
    whole = {"the hidden size": layout.shape.hidden}
    if (experts := layout.shape.experts) and experts.latent_size:
        whole["the experts' latent size"] = experts.latent_size
    if latent := layout.shape.latent:
        whole["the compressed query"] = latent.query_down or 0
        whole["the compressed key and value, with the rotary key,"] = latent.key_value_down
    for name, width in whole.items():
        if width % unit:
            return f"{name} is {width}"
    for _, name, split in _fp8_widths(layout):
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
