"""Megatron's configuration checks."""

from __future__ import annotations

from megatron.core.transformer import TransformerConfig

from mindspeed_tp.layout.limits import check_heads
from mindspeed_tp_patches.engine import Call, frameworks, patch, versions
from mindspeed_tp_patches.stand_ins import absent


@patch(
    "megatron.core.transformer.transformer_config:TransformerConfig.__post_init__",
    reason="It rejects heads and KV groups that do not divide, and kernels that are absent.",
)
def validate(call: Call, config: TransformerConfig) -> None:
    frameworks.catch_up()
    absent.relax_options(config)
    ranks, heads = config.tensor_model_parallel_size, config.num_attention_heads
    groups = heads if config.num_query_groups is None else config.num_query_groups
    shares_groups = ranks % groups == 0 and versions.RANKS_CAN_SHARE_A_GROUP.hold()
    if heads % ranks == 0 and (groups % ranks == 0 or shares_groups):
        return call()
    check_heads(heads, groups)
    if config.kv_channels is None:
        config.kv_channels = config.hidden_size // heads
    # Stock derives nothing else from these two, so multiples pass while its other checks still run.
    config.num_attention_heads, config.num_query_groups = heads * ranks, groups * ranks
    try:
        call()
    finally:
        config.num_attention_heads, config.num_query_groups = heads, groups
