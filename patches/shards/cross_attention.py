"""Cross attention, whose keys come from a sequence of another length than its queries."""

from __future__ import annotations

from contextlib import ExitStack

from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.attention import Attention
from torch import Tensor

from mindspeed_tp.collectives import forward_context, sequence
from mindspeed_tp.layers.shard_spec import columns, rows
from mindspeed_tp.layers.state import decision_of
from mindspeed_tp.layout import Split, refusals
from mindspeed_tp_patches.engine import Call, patch
from mindspeed_tp_patches.shards.attention_parts import build_by_head, decision_by_head

CROSS = "megatron.core.transformer.attention:CrossAttention"


@patch(f"{CROSS}.__init__", part="T5", reason="It gives every rank the same number of heads.")
def build_cross_attention(call: Call, module: Attention, config: TransformerConfig) -> None:
    decision = decision_by_head(call, module)
    # Stock rejects grouped queries here.
    if decision is None or config.num_query_groups != config.num_attention_heads:
        return call()
    if config.window_size or config.context_parallel_size > 1:
        raise refusals.refusal("cross_attention", decision.reasons)
    heads = decision.layout.attention
    linears = {
        "linear_q": rows(heads.projection),
        "linear_kv": rows(heads.features(2 * heads.head_size)),  # a pair of K and V for each head
        "linear_proj": columns(heads.projection),
    }
    build_by_head(call, module, decision, linears)


@patch(
    f"{CROSS}.get_query_key_value_tensors", part="T5", reason="Its keys have a length of their own."
)
def keys_of_the_encoder(call: Call, module: Attention, key_value_states: Tensor | None) -> object:
    if not module.config.sequence_parallel or key_value_states is None:
        return call()
    linear, keys_split = module.linear_kv, sequence.recorded(_split_of(key_value_states, module))
    with (
        ExitStack() as scope,
        linear.register_forward_pre_hook(lambda *_: scope.enter_context(keys_split), prepend=True),
        linear.register_forward_hook(lambda *_: scope.close()),
    ):
        return call()


def _split_of(states: Tensor, module: Attention) -> Split:
    group = module.pg_collection.tp
    if encoder := forward_context.current().encoder:
        return encoder.sequence
    with sequence.recorded(None):
        if decision_of(module):
            return sequence.split_of_local(states, group)
        return sequence.uneven_split_of_local(states, group) or Split((len(states),) * group.size())
