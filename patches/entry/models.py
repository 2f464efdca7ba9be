"""Patches the constructors of GPT, BERT and T5, to choose their layers once for the whole model.

`_decide` picks stock's layers or the unaligned ones. `_construct` runs Megatron's constructor with
that decision in `decisions.construction`, where the patches in `shards/` read it. It then adds the
hooks for the forward pass (`passes.py`) and for loading weights (`formats/weights.py`).
"""

from __future__ import annotations

from dataclasses import replace

import torch
from megatron.core.models.common.language_module.language_module import LanguageModule
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import TransformerConfig

from mindspeed_tp.backends.libraries import has_te
from mindspeed_tp.errors import UnsupportedError
from mindspeed_tp.layers.unfused_attention import LocalAttentionForTE
from mindspeed_tp.layout import axes, options, refusals
from mindspeed_tp.layout.decision import Unaligned
from mindspeed_tp.layout.reasons import Reason
from mindspeed_tp_patches.engine import Call, frameworks, patch, registry
from mindspeed_tp_patches.entry import passes
from mindspeed_tp_patches.formats import weights
from mindspeed_tp_patches.policy import decisions, modules
from mindspeed_tp_patches.policy.job import job
from mindspeed_tp_patches.policy.layout_log import log_layout
from mindspeed_tp_patches.policy.model_state import model_state
from mindspeed_tp_patches.policy.unused import unused_by
from mindspeed_tp_patches.shards import gpt_parts, gpt_rope, vocabulary
from mindspeed_tp_patches.shards.fused_core import fuse_attention
from mindspeed_tp_patches.stand_ins import absent, te_specs
from mindspeed_tp_patches.stand_ins.te_specs import Spec

GPT = "megatron.core.models.gpt.gpt_model:GPTModel"
BERT = "megatron.core.models.bert.bert_model:BertModel"
T5 = "megatron.core.models.T5.t5_model:T5Model"
REASON = "The layers are chosen once, for the whole model."


@patch(f"{GPT}.__init__", reason=REASON)
def build_gpt(
    call: Call,
    model: LanguageModule,
    config: TransformerConfig,
    transformer_layer_spec: Spec,
    logit_dtype: torch.dtype | None = None,
) -> None:
    call = with_requested_vocabulary(call, model)
    lacks_te = te_specs.lacks_te(transformer_layer_spec)
    if lacks_te and (config.fp8 or config.fp4):
        raise UnsupportedError("FP8 and FP4 need Transformer Engine. Install it, or turn them off.")
    preferred = (
        job.options.preferred if job.options else te_specs.preferred_by(transformer_layer_spec)
    )
    call = finalize_job(call, config, transformer_layer_spec, preferred)
    decision = decide(call, config, transformer_layer_spec, preferred=preferred)
    if decision and logit_dtype not in (None, config.params_dtype):
        raise refusals.refusal("logit_dtype", decision.reasons)
    if lacks_te:
        absent.record("local layers for TE's")
    gpt_parts.adjust_config(config)
    construct(gpt_rope.before_building(call, config), model, decision)
    if job.fuses_attention and not decision:
        fuse_attention(model)
    if lacks_te and decision:  # A subclass may have kept stock's split, and TE takes packed input.
        fuse_attention(model, LocalAttentionForTE)
    gpt_parts.add_to(model)
    gpt_rope.add_to(model)


@patch(f"{BERT}.__init__", reason=REASON, part="BERT")
def build_bert(
    call: Call, model: LanguageModule, config: TransformerConfig, transformer_layer_spec: Spec
) -> None:
    call = finalize_job(call, config, transformer_layer_spec)
    decision = decide(call, config, transformer_layer_spec)
    if decision:
        registry.require("BERT")
        if config.context_parallel_size > 1:
            raise refusals.refusal("encoder_options", decision.reasons, "context parallelism")
    construct(call, model, decision)


@patch(f"{T5}.__init__", reason=REASON, part="T5")
def build_t5(
    call: Call,
    model: LanguageModule,
    config: TransformerConfig,
    encoder_config: TransformerConfig,
    transformer_decoder_layer_spec: Spec,
    position_embedding_type: str,
) -> None:
    spec = transformer_decoder_layer_spec
    encoder = decide(call, encoder_config, spec)
    decision = decide(call, config, spec, required=encoder.reasons.items if encoder else ())
    if decision:
        registry.require("T5")
        refused = {
            "relative positions": position_embedding_type == "relative",
            "a pipeline": config.pipeline_model_parallel_size > 1,
            "context parallelism": config.context_parallel_size > 1,
        }
        refusals.refuse_any("encoder_options", decision.reasons, refused)
    construct(call, model, decision)


def with_requested_vocabulary(call: Call, model: LanguageModule) -> Call:
    size = model_state(model).requested_vocabulary
    return call.with_changes(vocab_size=size) if size else call


def finalize_job(
    call: Call,
    config: TransformerConfig,
    spec: Spec,
    preferred: tuple[Reason, ...] = (),
    pattern: str = "",
) -> Call:
    """Undoes the flags' provisional decision if this model suits stock's layers after all.

    Returns `call`, with stock's padded vocabulary if the job uses stock's layers.
    """
    pending = job.provisional
    if pending is None or job.options is None:
        return call
    on_stock = call.with_changes(vocab_size=pending.stock_vocabulary(call.argument("vocab_size")))
    job.options = replace(job.options, sequence=options.sequence_of(pending.flags))
    if pending.shape == decisions.shape_of(config, config.tensor_model_parallel_size):
        pending.shape = None
        if job.decision and not decide(
            on_stock, config, spec, preferred=preferred, pattern=pattern
        ):
            job.decision = None
            pending.restore_stock_flags()
    return call if job.decision else on_stock


def decide(
    call: Call,
    config: TransformerConfig,
    spec: Spec,
    required: tuple[Reason, ...] = (),
    preferred: tuple[Reason, ...] = (),
    pattern: str = "",
) -> Unaligned | None:
    """Returns the decision for the model that `call` builds, or None for stock's layers."""
    groups: ProcessGroupCollection | None = call.argument("pg_collection", None)
    if (group := modules.tp_group_of(groups)) is None:
        return None
    if te_specs.has_local_attention(spec):
        lacking = {
            options.LATENT_ATTENTION: config.multi_latent_attention,
            options.CONTEXT_PARALLELISM: config.context_parallel_size > 1,
        }
        required += options.those_that_hold(lacking)
    # A hybrid's `spec` is only that of its attention, and its pattern says what else it has.
    unused = frozenset() if pattern else unused_by(spec, config)
    # In a pipeline, only one stage is given that spec.
    lacks_mtp = not pattern and call.argument("mtp_block_spec", None) is None
    if config.pipeline_model_parallel_size == 1 and lacks_mtp:
        unused |= {axes.MTP}
    size = call.argument("vocab_size")
    return decisions.decision_for(config, group.size(), size, required, preferred, unused, pattern)


def construct(call: Call, model: LanguageModule, decision: Unaligned | None) -> None:
    state = model_state(model)
    state.decision, state.has_decided = decision, True  # The guards in its constructor read these.
    with decisions.constructing(decision, axes.VOCABULARY):
        call()
    has_te_shape = weights.has_te_shape(model)
    if decision or has_te_shape:
        te_specs.add_extra_states(model, has_te_shape)
    weights.add_load_hooks(model, has_te_shape, is_ours=bool(decision) or not has_te())
    passes.attach_to_model(model)
    vocabulary.register(model, model.vocab_size)
    absent.report()
    if frameworks.progress.packages:  # They do not go through `megatron.training`, which logs it.
        log_layout(decision)
