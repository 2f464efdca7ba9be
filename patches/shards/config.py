"""Lets Megatron's config accept heads and KV groups that do not divide the TP size."""

from __future__ import annotations

from megatron.core.transformer import TransformerConfig

from mindspeed_tp.layers.sharded import nominal_sizes
from mindspeed_tp.layout.limits import check_heads
from mindspeed_tp_patches.engine import Call, frameworks, patch, temporary, versions
from mindspeed_tp_patches.shards import stages
from mindspeed_tp_patches.stand_ins import absent


@patch(
    "megatron.core.transformer.transformer_config:TransformerConfig.__post_init__",
    reason="It rejects heads and KV groups that do not divide, and kernels that are absent.",
)
def validate(call: Call, config: TransformerConfig) -> None:
    frameworks.catch_up()
    absent.relax_options(config)
    stages.before_validation(config)
    nominal = _nominal_heads(config) | _nominal_mixers(config)
    with temporary.attributes(config, **nominal):
        return call()


def _nominal_heads(config: TransformerConfig) -> dict[str, int]:
    """Stock derives nothing else from the sizes, so its other checks can run on nominal ones."""
    ranks, heads = config.tensor_model_parallel_size, config.num_attention_heads
    groups = heads if config.num_query_groups is None else config.num_query_groups
    shares_groups = ranks % groups == 0 and versions.RANKS_CAN_SHARE_A_GROUP.hold()
    if heads % ranks == 0 and (groups % ranks == 0 or shares_groups):
        return {}
    check_heads(heads, groups)
    if config.kv_channels is None:
        config.kv_channels = config.hidden_size // heads
    config.num_query_groups = groups
    return nominal_sizes(ranks, num_attention_heads=heads, num_query_groups=groups)


def _nominal_mixers(config: TransformerConfig) -> dict[str, int]:
    names = "linear_num_key_heads", "linear_num_value_heads"
    sizes = {name: size for name in names if (size := getattr(config, name, None))}
    return nominal_sizes(config.tensor_model_parallel_size * config.context_parallel_size, **sizes)
