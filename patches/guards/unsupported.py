"""Refuses the features of Megatron that would go wrong on uneven shards, mostly silently."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import cache, partial

import torch
from megatron.core.models.common.language_module.language_module import LanguageModule
from megatron.core.models.gpt.gpt_model import GPTModel
from megatron.core.transformer import MegatronModule, TransformerConfig
from megatron.core.transformer.transformer_block import TransformerBlock
from torch.nn import Module

from mindspeed_tp.errors import UnsupportedError
from mindspeed_tp.layers.state import decision_of
from mindspeed_tp.layout import axes, refusals
from mindspeed_tp.layout.reasons import Reasons
from mindspeed_tp_patches.engine import Call, patch, versions
from mindspeed_tp_patches.policy import decisions, modules
from mindspeed_tp_patches.policy.job import extras_of
from mindspeed_tp_patches.policy.model_state import existing_state

CORE = "megatron.core"
LANGUAGE = f"{CORE}.models.common.language_module.language_module:LanguageModule"
FSDP = f"{CORE}.distributed.fsdp.mcore_fsdp_adapter:FullyShardedDataParallel"
OTHERS = "Refuses a model that is not made of transformer blocks."


def _refuse(key: str, *models: Module | None) -> None:
    if reasons := modules.reasons_in(*(model for model in models if model is not None)):
        raise refusals.refusal(key, reasons)


@patch(f"{CORE}.models.common.vision_module.vision_module:VisionModule.__init__", reason=OTHERS)
@patch(f"{LANGUAGE}.__init__", reason=OTHERS)
def other_model(call: Call, model: MegatronModule, config: TransformerConfig) -> None:
    """Checks a model that has not chosen its layers, as GPT has. Each block chooses its own."""
    call()
    flags = [word for word in extras_of(config).as_flags() if word.startswith("--")]
    if flags and isinstance(model, LanguageModule) and not isinstance(model, GPTModel):
        raise UnsupportedError(
            f"Only GPTModel has {', '.join(flags)}, and this is a {type(model).__name__}. "
            "Leave that out."
        )
    if (state := existing_state(model)) and state.has_decided:
        return
    group = modules.tp_group(getattr(model, "tp_group", None))
    unused = decisions.unused_except(axes.HEADS)
    decision = (
        None if group is None else decisions.decision_for(config, group.size(), unused=unused)
    )
    if decision or config.sequence_parallel:
        check = partial(_require_block, decision.reasons if decision else None)
        model.register_forward_pre_hook(check, with_kwargs=True)


def _require_block(
    reasons: Reasons | None, model: MegatronModule, args: tuple, kwargs: dict[str, object]
) -> None:
    if modules.first_in(model, TransformerBlock):
        return
    ranks, names = model.config.tensor_model_parallel_size, _parameters(type(model).forward)
    for name, ids in (*zip(names[1:], args, strict=False), *kwargs.items()):
        if name.endswith("input_ids") and torch.is_tensor(ids) and ids.size(-1) % ranks:
            reasons = reasons or Reasons.of_sequence(ids.size(-1), ranks)
    if reasons:
        raise refusals.refusal("other_models", reasons, type(model).__name__)


@cache
def _parameters(function: Callable[..., object]) -> list[str]:
    return list(inspect.signature(function).parameters)


@patch(
    f"{CORE}.distributed.torch_fully_sharded_data_parallel:TorchFullyShardedDataParallel.__init__",
    reason="Refuses FSDP.",
)
@patch(f"{FSDP}.__init__", releases=versions.FSDP_IS_A_CLASS, reason="Refuses FSDP.")
def fsdp_class(call: Call, wrapper: Module, module: Module) -> None:
    _refuse("fsdp", module)
    call()


@patch(FSDP, releases=versions.FSDP_IS_A_FUNCTION, reason="Refuses FSDP.")
def fsdp_function(call: Call, module: Module) -> Module:
    _refuse("fsdp", module)
    return call()


@patch(f"{CORE}.resharding.refit:reshard_model_weights", reason="Refuses online resharding.")
def reshard(
    call: Call, src_model: Module | list[Module] | None, target_model: Module | list[Module] | None
) -> object:
    for models in (src_model, target_model):
        _refuse("resharding", *(models if isinstance(models, (list, tuple)) else [models]))
    return call()


@patch(
    f"{CORE}.transformer.moe.upcycling_utils:upcycle_state_dict",
    reason="Refuses upcycling to experts that do not divide.",
)
def upcycle(call: Call, moe_model: list[Module]) -> object:
    for part in (part for model in moe_model for part in model.modules()):
        if (decision := decision_of(part)) and axes.EXPERTS in decision.layout.uneven:
            raise refusals.refusal("upcycling", decision.reasons)
    return call()
