"""Which layers a model gets: stock's where its sizes divide, the unaligned ones where not."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import torch
from megatron.core.tensor_parallel.layers import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_block import TransformerBlock
from megatron.core.utils import get_tensor_model_parallel_group_if_none
from torch.distributed import ProcessGroup

from mindspeed_tp import environment
from mindspeed_tp.collectives.scope import ScopedVariable
from mindspeed_tp.extras import Extras
from mindspeed_tp.layers.linear import UnalignedColumnParallelLinear, UnalignedRowParallelLinear
from mindspeed_tp.layers.sharded import ShardedLayer
from mindspeed_tp.layout import ModelLayout, ModelShape, Partition, plan, refusals
from mindspeed_tp_patches.installation import megatron_version

#: The layout of the model whose constructor is running, if it gets the unaligned layers.
under_construction: ScopedVariable[ModelLayout] = ScopedVariable("layout")


@dataclass
class Flags:
    """What the flags of `megatron.training` ask of every model in this process."""

    #: Why the unaligned layers are needed even if the weights divide.
    need_unaligned: str | None = None
    #: Whether they are wanted for their kernels, wherever they can serve. None without flags.
    prefer_unaligned: bool | None = None
    #: The outcome, for the shape that the flags describe.
    unaligned: bool = False
    vocabulary_multiple: int = 128
    extras: Extras = field(default_factory=Extras)


flags = Flags()

_UNALIGNED = {
    ColumnParallelLinear: UnalignedColumnParallelLinear,
    RowParallelLinear: UnalignedRowParallelLinear,
    UnalignedColumnParallelLinear: UnalignedColumnParallelLinear,
    UnalignedRowParallelLinear: UnalignedRowParallelLinear,
}


@cache
def megatron_release() -> tuple[int, ...]:
    return megatron_version().release


def tp_group(given: ProcessGroup | None, is_expert: bool = False) -> ProcessGroup | None:
    """None where Megatron runs without process groups; there is nothing to split then."""
    if given is not None or not torch.distributed.is_initialized():
        return given
    return get_tensor_model_parallel_group_if_none(None, is_expert=is_expert)


def tp_group_of(pg_collection: Any) -> ProcessGroup | None:
    return tp_group(getattr(pg_collection, "tp", None))


def shape_of(config: Any, vocabulary: int | None = None) -> ModelShape:
    return ModelShape(
        hidden=config.hidden_size,
        heads=config.num_attention_heads,
        groups=config.num_attention_heads
        if config.multi_latent_attention
        else config.num_query_groups,
        head_size=config.kv_channels,
        ffn=config.ffn_hidden_size,
        gated=config.gated_linear_unit,
        vocabulary=vocabulary,
        output_gate=config.attention_output_gate and not config.multi_latent_attention,
    )


def choose_layout(
    config: Any,
    group: ProcessGroup | None,
    vocabulary: int | None = None,
    preferred: bool = False,
    needed: bool = False,
) -> ModelLayout | None:
    """None for stock's layers. Raises if the unaligned ones are needed but cannot serve."""
    if group is None:
        return None
    shape = shape_of(config, vocabulary)
    if not (needed or is_unaligned(config, shape, group.size(), preferred)):
        return None
    layout = layout_for(config, shape, group.size())
    refusals.check_config(config, describe(layout))
    return layout


def layout_for(config: Any, shape: ModelShape, ranks: int) -> ModelLayout:
    layout = replace(plan(shape, ranks), also_uneven=_also_uneven(config, shape, ranks))
    return layout.with_requested_vocabulary()


def is_unaligned(config: Any, shape: ModelShape, ranks: int, preferred: bool) -> bool:
    in_use = shape if _has_dense_mlp(config) else replace(shape, ffn=ranks)
    if in_use.uneven_sizes(ranks) or _also_uneven(config, shape, ranks):
        return True
    if environment.forced() or flags.need_unaligned or extras_of(config).alibi:
        return True
    return preferred and refusals.refused_field(config) is None


def _also_uneven(config: Any, shape: ModelShape, ranks: int) -> tuple[str, ...]:
    sizes = []
    if config.num_moe_experts:
        expert_ranks = config.expert_tensor_parallel_size or ranks
        sizes.append(("expert width", config.moe_ffn_hidden_size or shape.ffn, expert_ranks))
        sizes.append(("shared expert width", config.moe_shared_expert_intermediate_size, ranks))
    if config.mtp_num_layers:
        sizes.append(("MTP projection width", shape.hidden, ranks))
    if shape.output_gate and megatron_release() < (0, 17):
        # It does not cut the gate where ranks share a group.
        sizes.append(("gated KV groups", shape.groups, ranks))
    return tuple(f"{what} {size}" for what, size, parts in sizes if size and size % parts)


def lacks_local_attention(config: Any) -> bool:
    """Whether stock needs TE's attention for this config."""
    return config.multi_latent_attention or config.context_parallel_size > 1


def extras_of(config: Any) -> Extras:
    return getattr(config, "mindspeed_tp_extras", None) or flags.extras


def _has_dense_mlp(config: Any) -> bool:
    every = config.moe_layer_freq
    return not config.num_moe_experts or (every != 1 if isinstance(every, int) else not all(every))


def layout_of_part(config: Any, group: ProcessGroup | None) -> ModelLayout | None:
    """The layout of an attention or MLP module, inside a model or built by itself."""
    model = under_construction.get()
    if model is None or group is None:
        return choose_layout(config, group)
    # T5's encoder has a config of its own.
    own = plan(shape_of(config, model.shape.vocabulary), model.ffn.ranks)
    return model if own.shape == model.shape else own


def describe(layout: ModelLayout) -> str:
    ranks = layout.ffn.ranks
    otherwise = (
        f"{environment.FORCE}=1" if environment.forced() else "unaligned layers in place of TE's"
    )
    uneven = *layout.shape.uneven_sizes(ranks), *layout.also_uneven
    sizes = ", ".join(uneven) or flags.need_unaligned or otherwise
    return f"{sizes} on {ranks} ranks"


def blocks_of(model: Any) -> Any:
    """Its decoder, or its encoder where it has none."""
    return inside_wrappers(getattr(model, "decoder", None) or model.encoder, TransformerBlock)


def inside_wrappers(module: Any, kind: type) -> Any:
    """The first module of that kind in `module`; without one, `module` itself."""
    return next((part for part in module.modules() if isinstance(part, kind)), module)


def layout_in(*models: torch.nn.Module) -> ModelLayout | None:
    parts = (part for model in models for part in model.modules())
    return next(filter(None, (getattr(part, "unaligned_layout", None) for part in parts)), None)


def describe_shards_in(*models: torch.nn.Module) -> str | None:
    """The models' uneven shards in words, or None if they have only stock's layers."""
    for module in (module for model in models for module in model.modules()):
        if layout := getattr(module, "unaligned_layout", None):
            return describe(layout)
        if isinstance(module, ShardedLayer):
            return f"shards of {module.partition.split.sizes}"
    return None


def with_unaligned_linears(submodules: Any, layout: ModelLayout, **partitions: Partition) -> Any:
    """A copy of a spec's submodules, each named linear replaced by ours with its partition."""
    specs = {
        name: ModuleSpec(unaligned_class(submodules, name, layout), params={"partition": partition})
        for name, partition in partitions.items()
    }
    return replace(submodules, **specs)


def unaligned_class(submodules: Any, name: str, layout: ModelLayout) -> Any:
    asked_for = getattr(submodules, name)
    if not isinstance(asked_for, type) or asked_for not in _UNALIGNED:
        raise foreign_layer(name, asked_for, layout)
    return _UNALIGNED[asked_for]


def foreign_layer(name: str, layer: Any, layout: ModelLayout) -> Exception:
    setting = f"{name}={getattr(layer, '__name__', layer)}"
    return refusals.refusal("other_layers", describe(layout), setting)
