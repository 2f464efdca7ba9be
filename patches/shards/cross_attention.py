"""Cross attention, whose keys come from a sequence of another length than its queries."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

from megatron.core.transformer.attention import CrossAttention

from mindspeed_tp.collectives import sequence
from mindspeed_tp.layout import Split, refusals
from mindspeed_tp_patches.engine.registry import Original, bind, patch
from mindspeed_tp_patches.entry import lengths
from mindspeed_tp_patches.policy import choice
from mindspeed_tp_patches.shards.attention_parts import build_by_head

CROSS = "megatron.core.transformer.attention:CrossAttention"


@patch(f"{CROSS}.__init__", reason="It gives every rank the same number of heads.")
def build(original: Original, module: Any, *args: Any, **kwargs: Any) -> None:
    call = bind(original, module, *args, **kwargs)
    config, group = call.arguments["config"], choice.tp_group_of(call.arguments["pg_collection"])
    layout = choice.layout_of_part(config, group)
    # Stock rejects grouped queries here.
    if layout is None or group is None or config.num_query_groups != config.num_attention_heads:
        return original(module, *args, **kwargs)
    if config.window_size or config.context_parallel_size > 1:
        raise refusals.refusal("cross_attention", choice.describe(layout))
    linears = dict.fromkeys(("linear_q", "linear_kv", "linear_proj"))
    build_by_head(original, call, CrossAttention, linears, layout, group)


@patch(f"{CROSS}.get_query_key_value_tensors", reason="Its keys have a length of their own.")
def project(original: Original, module: Any, *args: Any, **kwargs: Any) -> Any:
    call = bind(original, module, *args, **kwargs)
    states = call.arguments["key_value_states"]
    if not module.config.sequence_parallel or states is None:
        return original(module, *args, **kwargs)
    encoder = lengths.encoder_sequence.get()
    with sequence.recorded_sequence.set(None):
        split = encoder.split if encoder else lengths.split_of_rows(module, states)
    split = split or Split((len(states),) * module.tp_group.size())
    linear, record = module.linear_kv, sequence.recorded_sequence.set(split)
    with (
        ExitStack() as scope,
        linear.register_forward_pre_hook(lambda *_: scope.enter_context(record), prepend=True),
        linear.register_forward_hook(lambda *_: scope.close()),
    ):
        return original(module, *args, **kwargs)
