"""Chooses the layers of a `HybridModel`, which was called `MambaModel` before 0.18."""

from __future__ import annotations

import inspect
from contextlib import nullcontext
from typing import Any

from megatron.core.models.common.language_module.language_module import LanguageModule
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.torch_norm import WrappedTorchNorm
from torch import Tensor

from mindspeed_tp.backends.libraries import has_te
from mindspeed_tp.errors import UnsupportedError
from mindspeed_tp.layers.state import decision_of
from mindspeed_tp.layout import axes, patterns, refusals
from mindspeed_tp_patches.engine import Call, patch, temporary, versions
from mindspeed_tp_patches.entry import lengths, models
from mindspeed_tp_patches.shards import layer_kinds, stages
from mindspeed_tp_patches.stand_ins import absent
from mindspeed_tp_patches.stand_ins.provider import without_te

HYBRID = "megatron.core.models.hybrid.hybrid_model:HybridModel"
MAMBA = "megatron.core.models.mamba.mamba_model:MambaModel"
OF_HYBRID: dict[str, Any] = {
    "releases": versions.HAS_HYBRID_MODEL,
    "part": "Mamba",
    "on_import": True,
}
OF_MAMBA = OF_HYBRID | {"releases": versions.HAS_ONLY_MAMBA_MODEL}
#: Stands for the layers of a `hybrid_layer_config_list`, each of which may have other sizes.
OWN_CONFIGS = "?"


@patch(f"{HYBRID}.forward", reason=lengths.REASON, **OF_HYBRID)
@patch(f"{MAMBA}.forward", reason=lengths.REASON, **OF_MAMBA)
def one_sequence(
    call: Call,
    model: LanguageModule,
    input_ids: Tensor,
    decoder_input: Tensor | None,
    labels: Tensor | None,
    inference_context: Any,
    inference_params: Any,
) -> object:
    context = inference_context or inference_params
    with lengths.pass_of(model, input_ids, decoder_input, labels, context):
        return call()


@patch(f"{HYBRID}.__init__", reason=models.REASON, **OF_HYBRID)
@patch(f"{MAMBA}.__init__", reason=models.REASON, **OF_MAMBA)
def build_hybrid(call: Call, model: LanguageModule, config: TransformerConfig) -> None:
    name = "hybrid_stack_spec" if versions.HAS_HYBRID_MODEL.hold() else "mamba_stack_spec"
    spec, pattern = call.argument(name) or _default_spec(), _pattern_of(call)
    call = models.with_requested_vocabulary(_with_stages(call, config), model)
    if not has_te():  # Megatron's specs for these models name TE's classes.
        absent.record("local layers for TE's")
        call = call.with_changes(**{name: (spec := without_te(spec))})
    attention = spec.submodules.attention_layer
    call = models.finalize_job(call, config, attention, pattern=pattern)
    decision = models.decide(call, config, attention, pattern=pattern)
    stack = inspect.getmodule(spec.module)
    with nullcontext() if has_te() else temporary.attributes(stack, TENorm=WrappedTorchNorm):
        models.construct(call, model, decision)
    if patterns.other_symbols(pattern):
        layer_kinds.require_equal_rows(model.decoder, model.pg_collection.tp)
    for layer in model.modules():
        _check_mixer(layer, model)


def _pattern_argument(call: Call) -> str | None:
    """Returns the name under which the caller gave a pattern."""
    return next((each for each in patterns.FIELDS if call.argument(each, None)), None)


def _with_stages(call: Call, config: TransformerConfig) -> Call:
    name = _pattern_argument(call)
    given = call.argument(name) if name else ""
    if patterns.MTP in given and not versions.PATTERN_HAS_STAGES_AND_MTP.hold():
        raise UnsupportedError(
            f"The pattern {given} has multi-token prediction, which needs megatron-core 0.17 or "
            f"newer. Leave out the part from {patterns.MTP} on."
        )
    staged = stages.pattern_with_stages(given, config)
    return call.with_changes(**{name: staged}) if name else call


def _default_spec() -> Any:
    from megatron.core.models.hybrid.hybrid_layer_specs import hybrid_stack_spec

    return hybrid_stack_spec


def _pattern_of(call: Call) -> str:
    if call.argument("hybrid_layer_config_list", None):
        return patterns.UNKNOWN + OWN_CONFIGS
    name = _pattern_argument(call)
    return call.argument(name) if name else patterns.UNKNOWN


def _check_mixer(layer: Any, model: LanguageModule) -> None:
    """Refuses a spec that has another class in the place of Mamba or of Gated DeltaNet."""
    mixer = layer._modules.get("mixer") or layer._modules.get("self_attention")
    if not hasattr(mixer, "in_proj") or layer_kinds.has_specs(mixer):
        return
    if (decision := decision_of(model)) and decision.uses_unaligned(axes.ANY):
        raise refusals.refusal("other_layers", decision.reasons, type(mixer).__name__)
    layer_kinds.require_equal_rows(mixer, model.pg_collection.tp)
