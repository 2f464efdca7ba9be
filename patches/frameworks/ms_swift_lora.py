"""Patches the LoRA of ms-swift and mcore-bridge: its factors' shards, and its checkpoints."""

from __future__ import annotations

import re
from contextvars import ContextVar
from dataclasses import replace
from pathlib import Path
from typing import Any

from megatron.core import dist_checkpointing
from torch.nn import Module

from mindspeed_tp import sharding
from mindspeed_tp.backends import libraries
from mindspeed_tp.layers import parameters
from mindspeed_tp.layers.checkpoints import placed_by
from mindspeed_tp.layers.like_te.linear import NormFirst
from mindspeed_tp.layers.shard_spec import ShardSpec
from mindspeed_tp.layers.state import decision_of
from mindspeed_tp.layout import refusals
from mindspeed_tp.sharding import factors
from mindspeed_tp_patches.engine import Call, patch, temporary

LORA = "mcore_bridge.tuners.lora:LoraParallelLinear"
GATE_AND_UP = "It stores the gate and up rows of a LoRA factor rank by rank."


@patch(
    "swift.megatron.utils.utils:prepare_adapter",
    reason="It would skip the layers that are not Transformer Engine's.",
)
def add_adapter(call: Call, model: Module) -> Module:
    for decision in filter(None, map(decision_of, model.modules())):
        if libraries.has_te() and not decision.keeps_te:
            raise refusals.refusal("lora_layers", decision.reasons)
    return call()


@patch(f"{LORA}.update_layer", reason="It builds the factors from sizes, and so as equal shards.")
def build_factors(call: Call, lora: Any, adapter_name: str) -> None:
    if not libraries.has_te():
        _describe_as_on_ascend(lora)
    call()
    if spec := _spec_to_match(lora):
        _match_base_shards(lora, adapter_name)
        if spec.dim:
            dropout = factors.dropout_on_shards(lora.base_layer, lora.lora_dropout[adapter_name])
            lora.lora_dropout[adapter_name] = dropout
        lora.set_adapter(lora.active_adapters)
    for factor in (lora.lora_A[adapter_name], lora.lora_B[adapter_name]):
        factors.reduce_gradients_like(lora.base_layer, factor)
        if lora.is_grouped and not libraries.has_te():
            # Megatron's gradient norm would take the TP ranks' different experts for replicas.
            for parameter in factor.parameters():
                vars(parameter)["tensor_model_parallel"] = True


@patch(
    "mcore_bridge.tuners.lora:_use_legacy_npu_local_linear",
    only_if=lambda: not libraries.has_te(),
    reason="Without MindSpeed it takes torch's Linear, which each TP rank would save as its own.",
)
def use_torchs_linear(call: Call) -> bool:
    return False


def _spec_to_match(lora: Any) -> ShardSpec | None:
    """Returns the base layer's spec, if the factor that mcore-bridge builds would not suit it."""
    spec = parameters.weight_spec(lora.base_layer)
    # It tells only TE's layers that the caller communicates, as an overlapped shared expert does.
    if getattr(lora.base_layer, "explicit_expert_comm", False) and not lora.is_expert:
        return spec
    return parameters.unless_stock(spec)


def _describe_as_on_ascend(lora: Any) -> None:
    """Without TE, mcore-bridge wants whole sizes, and computes the base layer's norm again."""
    base = lora.base_layer
    shape = list((base.weight0 if lora.is_grouped else base.weight).shape)
    if spec := parameters.weight_spec(base):
        shape[spec.dim] *= spec.split.ranks  # So the factor gets this rank's size.
    lora.out_features, lora.in_features = shape
    if isinstance(base, NormFirst):
        vars(base).update(_layernorm=base.normalize, _rmsnorm=base.normalize)


def _match_base_shards(lora: Any, name: str) -> None:
    """Rebuilds the split LoRA factor with the same shards as its base layer."""
    if (spec := _spec_to_match(lora)) is None:
        return
    split, size = (lora.lora_A, "output_size") if spec.dim else (lora.lora_B, "input_size")
    if not hasattr(built := split[name], "mindspeed_tp_matches"):
        has_bias = getattr(built, "use_bias", getattr(built, "bias", None) is not None)
        options: dict[str, Any] = {size: lora.r[name], "bias": has_bias}
        split[name] = sharding.linear_like(lora.base_layer, init_method=lambda _: None, **options)
        split[name].mindspeed_tp_matches = True
        split[name].to(built.weight.device, built.weight.dtype).load_state_dict(built.state_dict())


@patch(f"{LORA}.reset_lora_parameters", reason="It draws a factor by the width of one shard.")
def draw_factors(call: Call, lora: Any, adapter_name: str, init_lora_weights: object) -> None:
    spec = parameters.unless_stock(parameters.weight_spec(lora.base_layer))
    if spec is None or spec.dim == 0 or init_lora_weights is False:
        return call()
    _match_base_shards(lora, adapter_name)
    weight = lora.lora_A[adapter_name].weight
    whole = weight.new_empty(spec.whole_shape(weight))
    with temporary.attributes(weight, data=whole):
        call()
    return factors.copy_from_first_rank(weight, whole, spec.group)


#: While an adapter is loaded: the TP size whose equal shards lie end to end in the checkpoint, and
#: whether the unaligned layers saved it. They save in the order of TP=1.
_stored_order: ContextVar[tuple[int, bool] | None] = ContextVar("stored_order", default=None)


@patch("swift.megatron.utils.megatron_lm_utils:load_mcore_checkpoint", reason=GATE_AND_UP)
def load_checkpoint(call: Call, args: object, load_arg: str) -> object:
    if "adapter" not in load_arg or getattr(args, "use_megatron_fsdp", False):
        return call()
    with temporary.value(_stored_order, _order_in(Path(getattr(args, load_arg)))):
        return call()


def _order_in(root: Path) -> tuple[int, bool] | None:
    from mindspeed_tp.checkpoint.torch_dist import iteration_folder, read_metadata

    folder = iteration_folder(root)
    for key, stored in read_metadata(folder).state_dict_metadata.items():
        is_gated_factor = re.search(r"decoder\.layers\..*\.linear_fc1\.lora_B\..*weight$", key)
        if is_gated_factor and ".experts." not in key:
            saved = dist_checkpointing.load_common_state_dict(str(folder))["args"]
            ranks = saved.tensor_model_parallel_size
            is_ours = len({chunk.offsets[-2] for chunk in getattr(stored, "chunks", ())}) > ranks
            return (1, True) if is_ours else (ranks, False)
    return None


@patch(f"{LORA}.sharded_state_dict", reason=GATE_AND_UP)
def describe_factors(call: Call, lora: Any, prefix: str) -> dict[str, Any]:
    entries, order = call(), _stored_order.get()
    spec = parameters.weight_spec(lora.base_layer)
    if not (order and spec and prefix.endswith("linear_fc1.") and len(spec.own) == 2):
        return entries
    stored_ranks, is_ours = order
    if lora.is_expert or not (is_ours or not spec.is_stock):
        return entries
    ranges = tuple(
        tuple(run for rows in own for run in _as_stored(rows, spec.split.total, stored_ranks))
        for own in spec.ranges
    )
    offsets, metadata = call.argument("sharded_offsets"), call.argument("metadata")
    for name, factor in lora.lora_B.items():
        own_prefix = f"{prefix}lora_B.{name}."
        own_entries = factor.sharded_state_dict(own_prefix, offsets, metadata)
        for key in (f"{own_prefix}weight", f"{own_prefix}bias"):
            if key in entries and own_entries[key].data.numel():
                entries[key] = placed_by(replace(spec, ranges=ranges), own_entries[key])
    return entries


def _as_stored(rows: range, total: int, ranks: int) -> list[range]:
    """Maps rows in the order (gate, up) to the stored order (gate 0, up 0, gate 1, up 1, ...)."""
    width, runs = total // (2 * ranks), []
    for piece in range(rows.start // width, (rows.stop - 1) // width + 1):
        is_up, rank = divmod(piece, ranks)
        shift = (2 * rank + is_up - piece) * width
        start, stop = max(rows.start, piece * width), min(rows.stop, (piece + 1) * width)
        runs.append(range(start + shift, stop + shift))
    return runs
