"""Builds any layer that was written for equal shards, from the `ShardSpec`s of its parameters.

A new kind of layer needs only an axis and those specs. docs/development.md has an example.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable
from dataclasses import replace
from typing import Any, cast

import torch
import torch.distributed as dist
from megatron.core.transformer import MegatronModule, TransformerConfig
from torch.distributed import ProcessGroup
from torch.nn import Module

from mindspeed_tp.collectives import sequence
from mindspeed_tp.errors import UnsupportedError
from mindspeed_tp.layers import parameters
from mindspeed_tp.layers.checkpoints import pieces_of, with_section_keys
from mindspeed_tp.layers.shard_spec import ShardSpec
from mindspeed_tp.layers.sharded import config_with, nominal_sizes
from mindspeed_tp.layers.state import decision_of, state_of
from mindspeed_tp.layout import Split, axes, refusals
from mindspeed_tp.layout.decision import Unaligned
from mindspeed_tp.layout.mixers import Mixer, MixerLayout
from mindspeed_tp.layout.reasons import Reasons
from mindspeed_tp.sharding.factors import copy_from_first_rank
from mindspeed_tp_patches.engine import Call
from mindspeed_tp_patches.policy import decisions, modules, specs

#: Takes the axis's split and the config, and returns each split parameter's spec by its path in
#: the layer. A linear's name stands for its weight and its bias.
ShardSpecs = Callable[[Split, TransformerConfig], dict[str, ShardSpec]]


def add_axis(field: str) -> None:
    """Makes a config's `field` an axis of the same name, for the models that set it."""
    decisions.OTHER_AXES[field] = lambda config: getattr(config, field, None)


def build_along(axis: str, shard_specs: ShardSpecs, call: Call, layer: Module) -> None:
    """Runs the layer's constructor, which takes `config`, `submodules` and `pg_collection`.

    On the unaligned layers, the constructor is told a nominal size for `axis`. So whatever it works
    out as that size over the TP size is this rank's true part.
    """
    config, submodules = call.argument("config"), call.argument("submodules")
    group = modules.tp_group_of(call.argument("pg_collection"))
    if group is None:
        return call()
    decision = decisions.decision_of_part(config, group, axis)
    split = Split.balanced(getattr(config, axis), group.size())
    split = decision.layout[axis] if decision else split
    # Equal shards are saved by these specs too, or the sections would be stored rank by rank.
    declared = {
        path: replace(spec, group=group, axis=axis)
        for path, spec in shard_specs(split, config).items()
    }
    linears = {path: spec for path, spec in declared.items() if hasattr(submodules, path)}
    if decision is None:
        call()
        for path, spec in linears.items():  # Stock's linears do not know of their sections.
            dims = parameters.specs_of(linear := layer.get_submodule(path))
            parameters.register(linear, {n: replace(spec, dim=dims[n].dim) for n in dims})
    else:
        own = nominal_sizes(group.size(), **{axis: split.sizes[group.rank()]})
        nominal = config_with(config, **own)
        unaligned = specs.with_unaligned_linears(submodules, decision, axis, linears)
        _construct(call, layer, nominal, unaligned)
        state_of(layer).decision = decision
    for path in declared.keys() - linears.keys():
        _register(layer, path, declared[path])
    if decision:
        _require_specs(layer)
        _make_ranks_alike(layer, group)
    return None


def build_whole(
    call: Call,
    layer: Module,
    decision: Unaligned,
    axis: str,
    sizes: dict[str, int],
    shard_specs: dict[str, ShardSpec],
    options: dict[str, object],
) -> None:
    """Runs the layer's constructor as on one rank, and then keeps this rank's shards.

    Only its linears are built as shards. Its other parameters are small, and so get one rank's
    initial values. `sizes` are the config's fields that the constructor divides by the TP size,
    and `options` other fields that it is to see.
    """
    config, submodules = call.argument("config"), call.argument("submodules")
    group = call.argument("pg_collection").tp
    declared = {
        path: replace(spec, group=group, axis=axis)
        for path, spec in _in_own_order(layer, shard_specs).items()
    }
    linears = {path: spec for path, spec in declared.items() if hasattr(submodules, path)}
    nominal = config_with(config, **nominal_sizes(group.size(), **sizes), **options)
    unaligned = specs.with_unaligned_linears(submodules, decision, axis, linears)
    _construct(call, layer, nominal, unaligned)
    state_of(layer).decision = decision
    for path in declared.keys() - linears.keys():
        whole = layer.get_parameter(path)
        whole.data = declared[path].shard(whole.data)
        _register(layer, path, declared[path])
    _require_specs(layer)


def _in_own_order(layer: Module, shard_specs: dict[str, ShardSpec]) -> dict[str, ShardSpec]:
    reorder = state_of(layer).reorder
    return {path: reorder(spec) if reorder else spec for path, spec in shard_specs.items()}


def layout_for(
    call: Call,
    layer: Module,
    decision: Unaligned | None,
    mixer: Mixer,
    may_override: Container[str] = (),
) -> MixerLayout | None:
    """Returns the mixer's layout, or None if it keeps stock's shards.

    A subclass keeps those wherever they work, as does a mixer of other sizes than the model's
    config has announced. Elsewhere our code must not skip a method of the subclass, so that may
    override only its constructor and the methods in `may_override`.
    """
    if decision is None:
        return None
    stock, layout = cast(type, call.target.owner), decision.layout.mixers.get(mixer.axis)
    layout = layout if layout and layout.mixer == mixer else None
    if layout and type(layer) is stock:
        return layout
    divides = mixer.divides(call.argument("pg_collection").tp.size())
    if divides and not decisions.LACKING_KERNELS[mixer.axis]():
        return None
    own = {name for kind in type(layer).__mro__ if kind not in stock.__mro__ for name in vars(kind)}
    skipped = [n for n in own & {*dir(stock)} if not n.startswith("__") and n not in may_override]
    if layout and (state_of(layer).reorder or not skipped):
        return layout
    if not divides:
        raise refusals.refusal("other_layers", decision.reasons, type(layer).__name__)
    return None


def build_stock(call: Call, layer: Module, shard_specs: dict[str, ShardSpec]) -> None:
    """Builds the layer with stock's shards, which stock's code also saves, and records those."""
    with decisions.constructing(None):
        call()
    group = call.argument("pg_collection").tp
    for path, spec in _in_own_order(layer, shard_specs).items():
        linear = layer._modules.get(path)
        for name in [f"{path}.{each}" for each in parameters.specs_of(linear)] or [path]:
            _register(layer, name, replace(spec, group=group, is_stock=True))
    if type(layer).forward is not cast(Any, call.target.owner).forward:
        require_equal_rows(layer, group)


def has_specs(mixer: Module) -> bool:
    return bool(parameters.specs_of(mixer))


def require_equal_rows(layer: Module, group: ProcessGroup) -> None:
    """Makes a layer with unknown code refuse a sequence that does not divide."""

    def check(layer: Module, arguments: tuple) -> None:
        if (split := sequence.known_split(group)) and not split.even:
            reasons = Reasons.of_sequence(split.total, split.ranks)
            raise refusals.refusal("other_layers", reasons, type(layer).__name__)

    layer.register_forward_pre_hook(check)


def save_by_section(call: Call, layer: Any, names: Iterable[str]) -> dict[str, Any]:
    """Runs a mixer's `sharded_state_dict`, with a key for each section of these parameters."""
    if decision_of(layer) is None:
        return call()
    prefix, offsets, metadata = map(call.argument, ("prefix", "sharded_offsets", "metadata"))
    entries = MegatronModule.sharded_state_dict(layer, prefix, offsets, metadata)
    for key in filter(entries.__contains__, (prefix + name for name in names)):
        # All versions store Mamba's convolution as the module that it once was.
        entries[key].key = entries[key].key.replace("conv1d_", "conv1d.")
        if pieces := pieces_of(entries[key]):
            suffixes = [f".{name}" for name in pieces.spec.sections]
            entries[key] = with_section_keys(entries[key], pieces, suffixes)
    return entries


def _construct(call: Call, layer: Module, nominal: object, submodules: object) -> None:
    """Only the constructor sees the `nominal` config. Afterwards, all parts get the true one."""
    call(config=nominal, submodules=submodules)
    for part in layer.modules():
        if getattr(part, "config", None) is nominal:
            part.config = call.argument("config")


def _register(layer: Module, path: str, spec: ShardSpec) -> None:
    owner_path, _, name = path.rpartition(".")
    owner = layer.get_submodule(owner_path)
    parameters.register(owner, parameters.specs_of(owner) | {name: spec})


def _make_ranks_alike(layer: Module, group: ProcessGroup) -> None:
    """Gives all ranks the first one's random streams and replicated parameters.

    To initialize its own split parameters, the layer draws more random numbers on some ranks than
    on others. Later draws, such as a router's weight, would then differ between the ranks.
    """
    streams = [torch.get_rng_state(), torch.cuda.get_rng_state()]
    dist.broadcast_object_list(streams, group=group, group_src=0)
    torch.set_rng_state(streams[0])
    torch.cuda.set_rng_state(streams[1])
    for parameter in layer.parameters():
        if parameters.spec_of(parameter) is None:
            copy_from_first_rank(parameter, parameter.detach(), group)


def _require_specs(layer: Module) -> None:
    """Raises if a split parameter has no spec or another shape, since it would be saved wrongly."""
    for path, parameter in layer.named_parameters():
        owner_path, _, name = path.rpartition(".")
        spec = parameters.specs_of(layer.get_submodule(owner_path)).get(name)
        # A linear that was given no spec has made one up, from its nominal size.
        if (spec is None or spec.axis == axes.ANY) and getattr(
            parameter, "tensor_model_parallel", False
        ):
            raise UnsupportedError(
                f"{type(layer).__name__} marks {path} as split, but gives it no ShardSpec. Add one."
            )
        if spec and parameter.size(spec.dim) != spec.own_size:
            raise UnsupportedError(
                f"{type(layer).__name__} has built {path} as {tuple(parameter.shape)}, but its "
                f"ShardSpec gives this rank {spec.own_size} in dimension {spec.dim}. Correct it."
            )
