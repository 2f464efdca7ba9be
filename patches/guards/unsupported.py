"""The parts of Megatron that would go wrong on uneven shards, most of them silently."""

from __future__ import annotations

from typing import Any

import torch
from megatron.core.models.bert.bert_model import BertModel
from megatron.core.models.common.language_module.language_module import LanguageModule
from megatron.core.models.gpt.gpt_model import GPTModel
from megatron.core.models.T5.t5_model import T5Model

from mindspeed_tp.layout import refusals
from mindspeed_tp_patches import extras
from mindspeed_tp_patches.engine.registry import Original, bind, patch
from mindspeed_tp_patches.policy import choice

CORE = "megatron.core"
LANGUAGE = f"{CORE}.models.common.language_module.language_module:LanguageModule"
_SUPPORTED = (GPTModel, BertModel, T5Model)
FSDP = f"{CORE}.distributed.fsdp.mcore_fsdp_adapter:FullyShardedDataParallel"


def _refuse(key: str, *models: Any, setting: str | None = None) -> None:
    if shards := choice.describe_shards_in(*(model for model in models if model is not None)):
        raise refusals.refusal(key, shards, setting)


@patch(
    f"{CORE}.models.common.vision_module.vision_module:VisionModule.__init__",
    reason="Refuses other kinds of model.",
)
@patch(f"{LANGUAGE}.__init__", reason="Refuses other kinds of model.")
def other_model(original: Original, model: Any, config: Any, *args: Any, **kwargs: Any) -> None:
    original(model, config, *args, **kwargs)
    if isinstance(model, LanguageModule) and not isinstance(model, GPTModel):
        extras.refuse_in(model, config)
    if isinstance(model, _SUPPORTED):
        return
    group = choice.tp_group(getattr(model, "tp_group", None))
    if layout := choice.choose_layout(config, group):
        raise refusals.refusal("other_models", choice.describe(layout), type(model).__name__)
    if config.sequence_parallel:
        model.register_forward_pre_hook(_refuse_uneven_ids, with_kwargs=True)


def _refuse_uneven_ids(model: Any, args: tuple, kwargs: dict[str, Any]) -> None:
    ranks = model.config.tensor_model_parallel_size
    for name, ids in bind(type(model).forward, model, *args, **kwargs).arguments.items():
        if name.endswith("input_ids") and torch.is_tensor(ids) and ids.size(-1) % ranks:
            shards = f"a sequence of {ids.size(-1)} on {ranks} ranks"
            raise refusals.refusal("other_models", shards, type(model).__name__)


@patch(
    f"{LANGUAGE}.setup_embeddings_and_output_layer",
    reason="Refuses an uneven vocabulary in other kinds of model.",
)
def other_vocabulary(original: Original, model: Any) -> None:
    if not isinstance(model, _SUPPORTED):
        _refuse("other_models", model, setting=type(model).__name__)
    original(model)


@patch(
    f"{CORE}.distributed.torch_fully_sharded_data_parallel:TorchFullyShardedDataParallel.__init__",
    reason="Refuses FSDP.",
)
@patch(f"{FSDP}.__init__", before="0.21", reason="Refuses FSDP.")
@patch(FSDP, since="0.21", reason="Refuses FSDP.")
def fully_sharded(original: Original, *args: Any, **kwargs: Any) -> None:
    _refuse("fsdp", bind(original, *args, **kwargs).arguments["module"])
    original(*args, **kwargs)


@patch(f"{CORE}.optimizer.muon:get_megatron_muon_optimizer", before="0.17", reason="Refuses Muon.")
@patch(f"{CORE}.optimizer:get_megatron_optimizer", reason="Refuses Muon and its kin.")
def optimizer(original: Original, *args: Any, **kwargs: Any) -> Any:
    arguments = bind(original, *args, **kwargs).arguments
    name = arguments["config"].optimizer
    if name not in ("adam", "sgd") or "muon" in original.__name__:
        _refuse("other_optimizers", *arguments["model_chunks"], setting=f"optimizer={name!r}")
    return original(*args, **kwargs)


@patch(f"{CORE}.resharding.refit:reshard_model_weights", reason="Refuses online resharding.")
def reshard(original: Original, *args: Any, **kwargs: Any) -> Any:
    arguments = bind(original, *args, **kwargs).arguments
    for models in (arguments["src_model"], arguments["target_model"]):
        _refuse("resharding", *(models if isinstance(models, (list, tuple)) else [models]))
    return original(*args, **kwargs)
