"""Patches slime's flags, and how it loads weights and hands them to the rollout engine."""

from __future__ import annotations

import copy
import pkgutil
from argparse import Namespace
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from megatron.core import parallel_state
from torch import Size, Tensor
from torch.nn import Module

from mindspeed_tp import sharding
from mindspeed_tp.layers import parameters
from mindspeed_tp.layers.sharded import config_with
from mindspeed_tp_patches.engine import Call, patch
from mindspeed_tp_patches.frameworks import experts
from mindspeed_tp_patches.policy.job import job
from mindspeed_tp_patches.shards import data_parallel

BACKEND = "slime.backends.megatron_utils"
COMMON = f"{BACKEND}.update_weight.common"
DIRECT = f"{BACKEND}.update_weight.hf_weight_iterator_direct"
PADS_EARLY = "It pads the vocabulary by the TP size, before the layers are chosen."

Named = tuple[str, Any]


@patch(
    f"{BACKEND}.megatron_patch.megatron_chunked_grad_coalesce_patch"
    ":_allreduce_non_tensor_model_parallel_grads",
    reason="It takes the place of Megatron's function, and so of our patch.",
)
def sum_replicated_gradients(call: Call, model: list[Any], tp_group: Any) -> None:
    data_parallel.sum_replicated(call, model, tp_group, ignores_marks=True)


@patch(f"{BACKEND}.arguments:_set_default_megatron_args", reason=PADS_EARLY)
def set_defaults(call: Call, args: Namespace) -> Namespace:
    args.mindspeed_tp_pads = bool(args.vocab_size and not args.padded_vocab_size)
    return call()


@patch(f"{BACKEND}.arguments:validate_args", reason=PADS_EARLY)
def validate(call: Call, args: Namespace) -> None:
    call()
    if job.decision and getattr(args, "mindspeed_tp_pads", False):
        pad = pkgutil.resolve_name(f"{BACKEND}.arguments:_vocab_size_with_padding")
        args.padded_vocab_size = pad(args.vocab_size, args)


@patch(f"{BACKEND}.hf_to_megatron.common:shard_mcore_tensor", reason="It cuts equal shards.")
def shard(call: Call, tensor: Tensor, parameter: Tensor) -> Tensor:
    return sharding.shard(parameter, tensor) if parameters.uneven_spec_of(parameter) else call()


@patch(f"{COMMON}:all_gather_param", reason="It gathers equal shards.")
def gather(call: Call, param: Tensor) -> Tensor:
    return sharding.gather(param) if parameters.uneven_spec_of(param) else call()


@patch(f"{COMMON}:_named_params_and_buffers_global", reason="It numbers experts by rank x count.")
def name_parameters(call: Call, args: Namespace, model: list[Module]) -> Iterator[Named]:
    """The two patches below ask for another view of the parameters, with a mark on `args`."""
    named, counts = call(), experts.counts_in(model)
    if counts:
        rank = parallel_state.get_expert_model_parallel_rank()
        named = _shifted(named, counts.starts[rank] - rank * counts.total // counts.ranks)
        if getattr(args, "mindspeed_tp_repeats", False) and counts.sizes[rank] < counts.largest:
            named = _with_repeats(named, counts.rows(rank)[-1])
    if getattr(args, "mindspeed_tp_describes_whole", False):
        named = ((name, _as_whole(parameter)) for name, parameter in named)
    return named


def _shifted(named: Iterator[Named], shift: int) -> Iterator[Named]:
    for name, parameter in named:
        number = experts.number_in(name)
        yield name if number is None else experts.renumbered(name, number + shift), parameter


def _with_repeats(named: Iterator[Named], expert: int) -> Iterator[Named]:
    for pair in named:
        yield from [pair] * (2 if experts.number_in(pair[0]) == expert else 1)


@patch(
    f"{BACKEND}.update_weight.update_weight_from_distributed"
    ":UpdateWeightFromDistributed._iter_expert_chunks",
    reason="All ranks send their n-th expert at once, which needs equal counts.",
)
def expert_chunks(call: Call, updater: Any) -> Iterator[list[Named]]:
    """A rank with one expert fewer sends its last one twice, and the second copy is dropped."""
    sent: set[str] = set()
    updater = copy.copy(updater)
    updater.args = config_with(updater.args, mindspeed_tp_repeats=True)
    for chunk in call.original(updater):
        if new := {name: weight for name, weight in chunk if name not in sent}:
            sent.update(new)
            yield list(new.items())


@patch(f"{DIRECT}:_get_megatron_local_param_infos", reason="It needs equal shapes on all ranks.")
def describe_parameters(call: Call, args: Namespace) -> object:
    return call(args=config_with(args, mindspeed_tp_describes_whole=True))


def _as_whole(parameter: Tensor) -> object:
    """Describes an uneven parameter as one that is not split, so that slime gathers nothing."""
    if (spec := parameters.uneven_spec_of(parameter)) is None:
        return parameter
    shape = spec.whole_shape(parameter)
    share = Size(shape).numel() // spec.split.ranks  # slime's buckets multiply it by the TP size.
    return SimpleNamespace(
        dtype=parameter.dtype, shape=shape, numel=lambda: share, element_size=parameter.element_size
    )


@patch(f"{DIRECT}:HfWeightIteratorDirect.get_hf_weight_chunks", reason="It gathers equal shards.")
def weight_chunks(call: Call, iterator: Any, megatron_local_weights: Mapping[str, Tensor]) -> Any:
    named = pkgutil.resolve_name(f"{COMMON}:named_params_and_buffers")
    own = dict(named(iterator.args, iterator.model))
    return call(megatron_local_weights=_Gathering(own, megatron_local_weights))


@dataclass
class _Gathering:
    """Gathers a weight when it is read. All ranks with a shard of it read it at the same point."""

    own: dict[str, Tensor]
    #: A copy of each parameter's values, usually on the host.
    values: Mapping[str, Tensor]

    def __getitem__(self, name: str) -> Tensor:
        parameter, values = self.own[name], self.values[name]
        return (
            sharding.gather(parameter, values.cuda())
            if parameters.uneven_spec_of(parameter)
            else values
        )
