"""Muon, which orthogonalizes whole matrices, on uneven shards."""

from __future__ import annotations

from contextlib import ExitStack
from itertools import accumulate
from types import SimpleNamespace
from typing import Any

import torch
from megatron.core.optimizer import OptimizerConfig
from torch import Tensor
from torch.nn import Module, Parameter

from mindspeed_tp.layers.parameters import spec_of, unless_stock
from mindspeed_tp.layers.shard_spec import ShardSpec
from mindspeed_tp.layout import refusals
from mindspeed_tp.layout.options import refused_optimizer
from mindspeed_tp_patches.engine import Call, patch, versions
from mindspeed_tp_patches.policy import modules

OPTIMIZER = "megatron.core.optimizer"
LAYER_WISE = f"{OPTIMIZER}.layer_wise_optimizer:LayerWiseDistributedOptimizer"
BUILDS = "Muon takes only whole KV groups for a QKV weight. Other optimizers are refused."
OWNERS = "Going by its own shards' sizes, each TP rank would give a weight to another replica."


def _spec(parameter: Tensor) -> ShardSpec | None:
    is_split = getattr(parameter, "tensor_model_parallel", False)
    return unless_stock(spec_of(parameter)) if is_split else None


@patch(
    f"{OPTIMIZER}.muon:get_megatron_muon_optimizer",
    releases=versions.MUON_HAS_OWN_BUILDER,
    reason=BUILDS,
)
@patch(f"{OPTIMIZER}:get_megatron_optimizer", reason=BUILDS)
def build_optimizer(call: Call, config: OptimizerConfig, model_chunks: list[Module]) -> object:
    setting = refused_optimizer(config.optimizer, getattr(config, "muon_tp_mode", None))
    if setting and (reasons := modules.reasons_in(*model_chunks)):
        raise refusals.refusal(setting.key, reasons, setting.text)
    if "muon" in config.optimizer:
        for name, parameter in (
            each for chunk in model_chunks for each in chunk.named_parameters()
        ):
            if "linear_qkv.weight" in name and _spec(parameter):
                vars(parameter)["is_qkv"] = True
    return call()


@patch(
    f"{OPTIMIZER}.emerging_optimizers:TensorParallelMuon.orthogonalize",
    f"{OPTIMIZER}.muon:TensorParallelMuon.orthogonalize",
    releases=versions.HAS_MUON,
    reason="It takes the whole size as this rank's times TP, and a QKV shard as whole groups.",
)
def orthogonalize(call: Call, muon: Any, p: Tensor, grad: Tensor) -> Tensor:
    """Gathers the momentum, takes the one-rank step, and keeps this rank's shard of it."""
    if (spec := _spec(p)) is None:
        return call()
    is_qkv = muon.split_qkv and muon.is_qkv_fn(p)
    mode = muon.tp_mode if hasattr(muon, "tp_mode") else muon.mode
    if mode == "blockwise" and not (is_qkv and getattr(muon, "split_qkv_per_head", False)):
        return _by_projection(call, muon, p, grad, spec) if is_qkv else call()
    whole = spec.gather(grad)
    return spec.shard(call(p=_as_whole(p, whole), grad=whole))


def _as_whole(parameter: Tensor, matrix: Tensor, **changes: object) -> object:
    """Returns what Muon reads of a parameter, for a `matrix` that no other rank shares."""
    return SimpleNamespace(**vars(parameter) | changes | {"partition_dim": -1}, shape=matrix.shape)


def _by_projection(call: Call, muon: Any, p: Tensor, grad: Tensor, spec: ShardSpec) -> Tensor:
    """Orthogonalizes this rank's rows of Q, of K and of V, each by themselves."""
    ends = list(accumulate(getattr(p, "qkv_split_shapes", None) or muon.qkv_split_shapes))
    in_group = torch.cat([torch.arange(run.start, run.stop) for run in spec.own]) % ends[-1]
    projections = torch.bucketize(in_group, torch.tensor(ends), right=True)
    result = torch.empty_like(grad)
    for projection in projections.unique():
        rows = (projections == projection).nonzero()[:, 0].to(grad.device)
        block = grad[rows]
        result[rows] = call(p=_as_whole(p, block, is_qkv=False), grad=block)
    return result


def _largest_shard(parameter: Parameter) -> Parameter:
    """Returns a parameter without memory, which has the same shape on all TP ranks."""
    shape = list(parameter.shape)
    if spec := _spec(parameter):
        shape[spec.dim] = spec.split.largest
    stand_in = Parameter(torch.empty(shape, dtype=parameter.dtype, device="meta"))
    vars(stand_in).update(vars(parameter))
    return stand_in


@patch(f"{LAYER_WISE}.shard_params", releases=versions.HAS_MUON, reason=OWNERS)
def deal_out(call: Call, _: object, optimizers: list[Any]) -> None:
    """It sorts the parameters by `numel()`, which for that time answers for the largest shard."""
    groups = (group for optimizer in optimizers for group in optimizer.param_groups)
    with ExitStack() as stack:
        for parameter in filter(_spec, (each for group in groups for each in group["params"])):
            parameter.numel = _largest_shard(parameter).numel
            stack.callback(delattr, parameter, "numel")
        call()


@patch(
    f"{LAYER_WISE}._compute_per_buffer_param_layout",
    releases=versions.MUON_OWNERS_FOLLOW_THE_BUFFER,
    reason=OWNERS,
)
def lay_out(call: Call, params: list[Parameter]) -> object:
    """Gives each parameter the room of its largest shard. The rest of that room is padding."""
    if not any(map(_spec, params)):
        return call()
    originals = {_largest_shard(each): each for each in params}
    layout = call(params=list(originals))
    layout.param_index_map = {
        originals[stand_in]: (start, start + originals[stand_in].numel(), bucket)
        for stand_in, (start, _, bucket) in layout.param_index_map.items()
    }
    return layout
