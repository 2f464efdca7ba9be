"""Falcon-H1 in Megatron-Bridge, whose model and stack of layers are its own classes."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from mindspeed_tp.layout import patterns
from mindspeed_tp_patches.engine import Call, patch
from mindspeed_tp_patches.entry import lengths, models

PACKAGE = "megatron.bridge.models.falcon_h1.modeling_falconh1"
MODEL = f"{PACKAGE}.falconh1_model:FalconH1Model"
NO_GROUP = "It names no TP group for its norm, so that every rank takes its copy to be the first."


@patch(f"{MODEL}.__init__", reason=models.REASON)
def build(call: Call, model: Any, config: Any, falconh1_stack_spec: Any) -> None:
    pattern = patterns.MAMBA + patterns.DENSE_LAYER  # Each layer has all three kinds.
    decision = models.decide(call, config, falconh1_stack_spec, pattern=pattern)
    models.construct(call, model, decision)
    model.decoder.pg_collection = model.pg_collection  # as Megatron's blocks have it


@patch(f"{MODEL}.forward", reason=lengths.REASON)
def run(
    call: Call,
    model: Any,
    input_ids: Tensor,
    decoder_input: Tensor | None,
    labels: Tensor | None,
    inference_context: Any,
) -> object:
    with lengths.pass_of(model, input_ids, decoder_input, labels, inference_context):
        return call()


@patch(f"{PACKAGE}.falconh1_layer:FalconH1Layer.sharded_state_dict", reason=NO_GROUP)
@patch(f"{PACKAGE}.falconh1_block:FalconH1Stack.sharded_state_dict", reason=NO_GROUP)
def store_norm_once(call: Call, module: Any, prefix: str) -> dict[str, Any]:
    entries = call()
    for key, entry in entries.items():
        if key.startswith((f"{prefix}norm.", f"{prefix}final_norm.")):
            stage, _, *others = entry.replica_id
            entry.replica_id = (stage, module.pg_collection.tp.rank(), *others)
    return entries
