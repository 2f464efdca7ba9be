"""Whole models choose their layers once, when they are built."""

from __future__ import annotations

import inspect
from typing import Any

from mindspeed_tp.errors import UnsupportedError
from mindspeed_tp.layout import ModelLayout, refusals
from mindspeed_tp_patches import extras
from mindspeed_tp_patches.engine.registry import Original, bind, patch
from mindspeed_tp_patches.policy import choice
from mindspeed_tp_patches.shards import vocabulary
from mindspeed_tp_patches.stand_ins import te_specs

GPT = "megatron.core.models.gpt.gpt_model:GPTModel"
BERT = "megatron.core.models.bert.bert_model:BertModel"
T5 = "megatron.core.models.T5.t5_model:T5Model"
REASON = "The layers are chosen once, for the whole model."


@patch(f"{GPT}.__init__", reason=REASON)
def build_gpt(original: Original, model: Any, *args: Any, **kwargs: Any) -> None:
    call = bind(original, model, *args, **kwargs)
    config, asked = call.arguments["config"], call.arguments["transformer_layer_spec"]
    if te_specs.lacks_te(asked) and (config.fp8 or config.fp4):
        raise UnsupportedError("FP8 and FP4 need Transformer Engine. Install it, or turn them off.")
    preferred = choice.flags.prefer_unaligned
    if preferred is None:
        preferred = te_specs.lacks_te(asked)
    layout = _choose(call, config, asked, preferred)
    if layout and call.arguments.get("logit_dtype") not in (None, config.params_dtype):
        raise refusals.refusal("logit_dtype", choice.describe(layout))
    spec = te_specs.without_te(asked, layout is not None)
    call.arguments["transformer_layer_spec"] = spec
    if layout and (mtp := call.arguments["mtp_block_spec"]):
        call.arguments["mtp_block_spec"] = te_specs.mtp_without_te(mtp)
    if config.mtp_num_layers:
        te_specs.mend_te_imports()
    extras.adjust_config(config)
    _construct(original, call, layout)
    extras.add_to(model)


@patch(f"{BERT}.__init__", reason=REASON)
def build_bert(original: Original, *args: Any, **kwargs: Any) -> None:
    call = bind(original, *args, **kwargs)
    layout = _choose(call, call.arguments["config"], call.arguments["transformer_layer_spec"])
    if layout and call.arguments["config"].context_parallel_size > 1:
        raise refusals.refusal("encoder_options", choice.describe(layout), "context parallelism")
    _construct(original, call, layout)


@patch(f"{T5}.__init__", reason=REASON)
def build_t5(original: Original, *args: Any, **kwargs: Any) -> None:
    call = bind(original, *args, **kwargs)
    config = call.arguments["config"]
    spec = call.arguments["transformer_decoder_layer_spec"]
    encoder = _choose(call, call.arguments["encoder_config"], spec)
    layout = _choose(call, config, spec, preferred=encoder is not None) or encoder
    refused = {
        "relative positions": call.arguments["position_embedding_type"] == "relative",
        "a pipeline": config.pipeline_model_parallel_size > 1,
        "context parallelism": config.context_parallel_size > 1,
    }
    if layout and (setting := next(filter(refused.get, refused), None)):
        raise refusals.refusal("encoder_options", choice.describe(encoder or layout), setting)
    _construct(original, call, layout)


def _choose(
    call: inspect.BoundArguments, config: Any, spec: Any, preferred: bool = False
) -> ModelLayout | None:
    group = choice.tp_group_of(call.arguments["pg_collection"])
    needed = choice.lacks_local_attention(config) and te_specs.has_local_attention(spec)
    return choice.choose_layout(config, group, call.arguments["vocab_size"], preferred, needed)


def _construct(
    original: Original, call: inspect.BoundArguments, layout: ModelLayout | None
) -> None:
    with choice.under_construction.set(layout):
        original(*call.args, **call.kwargs)
    call.args[0].unaligned_layout = layout
    vocabulary.publish(call.args[0], layout)
    te_specs.report()
