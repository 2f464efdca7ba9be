"""Gives uneven shards their true offsets in a distributed checkpoint.

To save or load, Megatron's `sharded_state_dict` describes each parameter as one of equal shards.
These patches replace that entry with one that follows the parameter's `ShardSpec`.
"""

from __future__ import annotations

from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer
from torch import Tensor
from torch.nn import Parameter

from mindspeed_tp.layers import parameters
from mindspeed_tp.layers.checkpoints import Entry, pieces_of, placed_by, with_section_keys
from mindspeed_tp_patches.engine import Call, patch, versions
from mindspeed_tp_patches.formats import optimizers, resharding
from mindspeed_tp_patches.policy import modules


@patch(
    "megatron.core.utils:make_sharded_tensor_for_checkpoint",
    reason="It stores a parameter as replicated if its layer does not list it as split.",
)
@patch(
    "megatron.core.utils:make_tp_sharded_tensor_for_checkpoint",
    reason="It places every split parameter as one of equal shards.",
)
def place_shard(call: Call, tensor: Tensor) -> Entry:
    """All parameters pass through here: linears, tied copies, sinks and bare parameters."""
    # Only parameters are looked up, because a miss indexes every layer again.
    spec = parameters.spec_of(tensor) if isinstance(tensor, Parameter) else None
    if spec is None or spec.is_stock:
        return call()
    entry = call()
    if "tp_axis" not in call.target.names:  # The other TP ranks hold no copies of this shard.
        entry.replica_id = (entry.replica_id[0], 0, *entry.replica_id[2:])
    return placed_by(spec, entry)


@patch(
    "megatron.core.transformer.mlp:apply_swiglu_sharded_factory",
    reason="It places gate and up at even offsets.",
)
def gate_and_up(call: Call, original_sh_ten: Entry, singleton_local_shards: bool) -> Entry:
    if (pieces := pieces_of(original_sh_ten)) is None:
        return call()
    if singleton_local_shards:
        return with_section_keys(original_sh_ten, pieces, ("_w", "_v"))
    return original_sh_ten


@patch(
    "megatron.core.ssm.utils:_split_tensor_factory",
    releases=versions.HAS_ONE_FACTORY_FOR_SECTIONS,
    part="a layer with sections",
    reason="It places each section of a parameter at an even offset.",
)
def sections(call: Call, orig_sh_ten: Entry, split_names: list[str]) -> Entry:
    if (pieces := pieces_of(orig_sh_ten)) is None:
        return call()
    return with_section_keys(orig_sh_ten, pieces, [f".{name}" for name in split_names])


@patch(
    "megatron.core.optimizer.distrib_optimizer:DistributedOptimizer.sharded_state_dict",
    reason="Its default format needs even shards, or does not survive a change of TP size.",
)
def optimizer_format(
    call: Call, optimizer: DistributedOptimizer, is_loading: bool, metadata: dict | None
) -> dict[str, object]:
    if modules.reasons_in(*optimizer.model_chunks):
        metadata = {"distrib_optim_sharding_type": "fully_reshardable"} | (metadata or {})
    entries = call(metadata=metadata)
    if is_loading and "param_state_sharding_type" in entries:
        optimizers.request_order(optimizer, entries)
        resharding.request(optimizer, entries, call.argument("model_sharded_state_dict"))
    return entries
