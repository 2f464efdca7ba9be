"""Decides which layers a Megatron config gets, and passes that on to the layers being built."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import replace
from typing import NamedTuple

from megatron.core.transformer import TransformerConfig
from torch.distributed import ProcessGroup

from mindspeed_tp import environment
from mindspeed_tp.backends.libraries import has_te
from mindspeed_tp.collectives import sequence
from mindspeed_tp.layers.one_rank import StandInGroup
from mindspeed_tp.layout import ModelShape, axes, fp8, patterns, refusals
from mindspeed_tp.layout.decision import Unaligned, decide, plan_in_units
from mindspeed_tp.layout.options import ALIBI, GATE, SOFT_CAP, Options, those_that_hold
from mindspeed_tp.layout.reasons import Reason, Reasons
from mindspeed_tp.layout.refusals import Conflict, Setting
from mindspeed_tp_patches.engine import frameworks, registry, temporary, versions
from mindspeed_tp_patches.policy.job import extras_of, job

#: The axes that new kinds of layer add, each with a function that reads its size from a config.
#: That function returns None for a model without such layers.
OTHER_AXES: dict[str, Callable[[TransformerConfig], int | None]] = {}
#: For a mixer's axis, a function that says why stock cannot run that mixer here, if it cannot.
LACKING_KERNELS: dict[str, Callable[[], Reason | None]] = {}


class Construction(NamedTuple):
    """What the constructor of a model, or of a large part of one, tells the layers inside it."""

    is_in_a_model: bool = False
    decision: Unaligned | None = None
    #: The axis of any linear or embedding that this constructor builds directly, not from a spec.
    axis: str = axes.ANY


_OUTSIDE = Construction()
construction = ContextVar("construction", default=_OUTSIDE)


def constructing(decision: Unaligned | None, axis: str = axes.ANY) -> AbstractContextManager:
    """Makes `decision` and `axis` visible to the constructors that run in the `with` block."""
    return temporary.value(construction, Construction(True, decision, axis))


def current_decision(axis: str) -> Unaligned | None:
    """Returns the decision of the model under construction, if `axis` gets the unaligned layers."""
    decision = construction.get().decision
    return decision if decision and decision.uses_unaligned(axis) else None


def decision_for(
    config: TransformerConfig,
    ranks: int,
    vocabulary: int | None = None,
    required: tuple[Reason, ...] = (),
    preferred: tuple[Reason, ...] = (),
    unused: frozenset[str] = frozenset(),
    pattern: str = "",
) -> Unaligned | None:
    """Returns the layout with its reasons, or None for stock's layers.

    `required`, `preferred` and `unused` are the fields of `Options` that do not follow from the
    config. `pattern` is that of a hybrid model.
    """
    environment.speeds_on(config.tensor_model_parallel_size)  # This raises if they do not fit.
    of_flags = job.options or Options()
    extras = extras_of(config)
    of_extras = those_that_hold(
        {ALIBI: extras.alibi, SOFT_CAP: bool(extras.attn_logit_softcapping)}
    )
    refused, units = (*refusals.refused_settings(config), *of_flags.refused), fp8.units_of(config)
    if units and not has_te():
        refused, units = (*refused, Setting("fp8_layers", f"fp8={config.fp8!r}")), None
    pattern = pattern or patterns.of_settings(config)
    if symbols := patterns.other_symbols(pattern):
        refused = (*refused, Setting("attention_variants", f"{symbols!r} in the layer pattern"))
    shape, unused = shape_of(config, ranks, vocabulary), unused | patterns.unused_by(pattern)
    shape = shape.in_pattern(config, pattern)
    shape = replace(shape, mixers=tuple(each for each in shape.mixers if each.axis not in unused))
    lacking = (LACKING_KERNELS[each.axis]() for each in shape.mixers)
    options = Options(
        required=(*of_flags.required, *of_extras, *filter(None, lacking), *required),
        preferred=preferred,
        refused=refused,
        unit=units.width if units else 1,
        block=units.block if units else 1,
        unused=unused,
        sequence=of_flags.sequence if config.sequence_parallel else None,
        weighs_tokens=bool(config.sequence_parallel) and not has_te(),
        stock_shares_groups=versions.RANKS_CAN_SHARE_A_GROUP.hold(),
        stock_splits_gates=versions.SPLITS_GATES_OF_SHARED_GROUPS.hold(),
    )
    decision = decide(shape, ranks, options.with_environment())
    if not isinstance(decision, Unaligned):
        return None
    require_patches_for(decision.shape)
    frameworks.require()
    if isinstance(config, TransformerConfig):  # and not a copy of the flags
        replace_settings(config, decision.replaced)
    return decision


def replace_settings(settings: object, conflicts: Iterable[Conflict]) -> None:
    """In a config or in flags, replaces each option that changes only speed and cannot hold."""
    for conflict in conflicts:
        for name, value in conflict.setting.instead.items():
            if hasattr(settings, name):
                setattr(settings, name, value)
        environment.warn_once_per_job(conflict.as_log_line())


def expect_sequence(config: TransformerConfig, length: int) -> None:
    """Replaces the options that need equal tokens for their speed, before anything sets them up."""
    own, ranks = length // config.context_parallel_size, config.tensor_model_parallel_size
    if config.sequence_parallel and not sequence.split_among(own, ranks).even:
        settings = [each for each in refusals.refused_settings(config) if each.instead]
        reasons = Reasons.of_sequence(own, ranks)
        replace_settings(config, [Conflict(each, reasons) for each in settings])


def require_patches_for(shape: ModelShape) -> None:
    for part, is_used in (("MoE", shape.experts), ("MLA", shape.latent), ("MTP", shape.mtp)):
        if is_used:
            registry.require(part)


def unused_except(*used: str) -> frozenset[str]:
    """Returns `Options.unused` for a part that is built by itself, and has only the axes `used`."""
    of_layers = axes.HEADS, GATE, axes.FFN, axes.EXPERTS, axes.MTP, *axes.OF_MIXERS, *OTHER_AXES
    return frozenset(of_layers) - set(used)


def decision_of_part(
    config: TransformerConfig, group: ProcessGroup | None, axis: str, *also_used: str
) -> Unaligned | None:
    """Returns the enclosing model's decision for `axis`, or else decides from the part's sizes."""
    if group is None or isinstance(group, StandInGroup):
        return None
    decision = construction.get().decision or decision_for(
        config, group.size(), unused=unused_except(axis, *also_used)
    )
    return decision if decision and decision.uses_unaligned(axis) else None


def decision_of_attention(
    config: TransformerConfig, group: ProcessGroup | None
) -> Unaligned | None:
    """Like `decision_of_part`, with a layout for the heads of `config`."""
    # A model has already checked the output gate, from the class in its spec.
    gate = () if construction.get().is_in_a_model else (GATE,)
    decision = decision_of_part(config, group, axes.HEADS, *gate)
    return decision and for_heads_of(config, decision)


def for_heads_of(config: TransformerConfig, decision: Unaligned) -> Unaligned:
    """Replans heads that differ from the model's, as in T5's encoder or Gemma 4's global layers."""
    ranks = decision.reasons.ranks
    own, of_model = shape_of(config, ranks, decision.shape.vocabulary), decision.shape
    shape = replace(own, experts=of_model.experts, mtp=of_model.mtp, mixers=of_model.mixers)
    if shape == decision.shape:
        return decision
    return replace(decision, layout=plan_in_units(shape, ranks, decision.unit, decision.block))


def shape_of(config: TransformerConfig, ranks: int, vocabulary: int | None = None) -> ModelShape:
    other_axes = tuple((axis, n) for axis, size in OTHER_AXES.items() if (n := size(config)))
    shape = ModelShape.of_config(config, ranks, vocabulary)
    return replace(shape, other_axes=other_axes, speeds=environment.speeds())
