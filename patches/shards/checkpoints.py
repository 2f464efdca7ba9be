"""Megatron's distributed checkpoints, where they work out even offsets of their own."""

from __future__ import annotations

from dataclasses import replace

from megatron.core.dist_checkpointing.mapping import ShardedTensorFactory
from megatron.core.models.common.language_module.language_module import LanguageModule
from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer

from mindspeed_tp.layers.shard_descriptions import is_placed_by_us
from mindspeed_tp.layers.sharded import ShardedLayer
from mindspeed_tp_patches.engine import Call, patch
from mindspeed_tp_patches.migration import flat_buffers
from mindspeed_tp_patches.policy import modules


@patch(
    "megatron.core.transformer.mlp:apply_swiglu_sharded_factory",
    reason="It places gate and up at even offsets.",
)
def gate_and_up(
    call: Call, original_sh_ten: ShardedTensorFactory, singleton_local_shards: bool
) -> ShardedTensorFactory:
    described = original_sh_ten
    if not is_placed_by_us(described):
        return call()
    if singleton_local_shards:
        return replace(described, build_fn=replace(described.build_fn, suffixes=("_w", "_v")))
    return described


@patch(
    "megatron.core.models.common.language_module.language_module"
    ":LanguageModule.tie_embeddings_and_output_weights_state_dict",
    reason="It places the last stage's copy of a tied embedding at an even offset, and fails "
    "beside multi-token prediction.",
)
def tied_copy(
    call: Call,
    model: LanguageModule,
    sharded_state_dict: dict,
    output_layer_weight_key: str,
    first_stage_word_emb_key: str,
) -> None:
    described, key = sharded_state_dict, output_layer_weight_key
    if getattr(model, "mtp_process", False) and key in described:
        # This stage uses its own embedding, but stock has allocated the output layer's weight too.
        # The optimizer needs a place for that, so it is one more replica, which is never stored.
        unused = described.pop(key)
        call()
        unused.key, unused.replica_id = first_stage_word_emb_key, (2, *unused.replica_id[1:])
        unused.allow_shape_mismatch, described[key] = True, unused
        return
    call()
    if key in described and (layer := modules.first_in(model.output_layer, ShardedLayer)):
        described[key] = layer.describe_shard(described[key], "weight")


@patch(
    "megatron.core.optimizer.distrib_optimizer:DistributedOptimizer.sharded_state_dict",
    reason="Its default format needs even shards, or does not survive a change of TP size.",
)
def optimizer_format(
    call: Call, optimizer: DistributedOptimizer, is_loading: bool, metadata: dict | None
) -> dict[str, object]:
    if modules.reasons_in(*optimizer.model_chunks):
        metadata = {"distrib_optim_sharding_type": "fully_reshardable"} | (metadata or {})
    described = call(metadata=metadata)
    if is_loading and "param_state_sharding_type" in described:
        flat_buffers.ask_for_verdict(optimizer, described)
    return described
