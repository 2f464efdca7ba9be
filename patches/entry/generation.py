"""Generation with Megatron's static KV cache, which holds the K/V of a rank's own groups."""

from __future__ import annotations

from typing import Any

from megatron.core.inference import utils
from megatron.core.models.gpt.gpt_model import GPTModel

from mindspeed_tp.collectives import sequence
from mindspeed_tp.layout import Split, refusals
from mindspeed_tp_patches.engine.registry import Original, bind, patch
from mindspeed_tp_patches.entry.models import GPT


def check(model: Any, arguments: dict[str, Any], shards: str) -> None:
    context, config = (
        arguments["inference_context"] or arguments.get("inference_params"),
        model.config,
    )
    if context is None:
        return
    refused = {
        "dynamic batching": not context.is_static_batching(),
        type(model).__name__: not isinstance(model, GPTModel),
        "context parallelism": config.context_parallel_size > 1,
        # The engines size their messages as the length over the TP size.
        "a sequence-parallel pipeline": (
            config.sequence_parallel and config.pipeline_model_parallel_size > 1
        ),
    }
    if setting := next(filter(refused.get, refused), None):
        raise refusals.refusal("inference", shards, setting)


@patch(f"{GPT}._postprocess", reason="It takes each rank's last row for the last token.")
def last_token(original: Original, model: Any, *args: Any, **kwargs: Any) -> Any:
    call, split = bind(original, model, *args, **kwargs), sequence.recorded_sequence.get()
    ours = isinstance(split, Split) and (getattr(model, "unaligned_layout", None) or not split.even)
    if not (ours and model.post_process and _wants_last_token_only(model, call.arguments)):
        return original(model, *args, **kwargs)
    assert isinstance(split, Split)
    holder = max(rank for rank, rows in enumerate(split.sizes) if rows)
    last = Split(tuple(int(rank == holder) for rank in range(split.ranks)))
    rows = call.arguments["hidden_states"]
    call.arguments["hidden_states"] = rows[len(rows) - last.sizes[model.tp_group.rank()] :]
    with sequence.recorded_sequence.set(last):
        return original(*call.args, **call.kwargs)


def _wants_last_token_only(model: Any, arguments: dict[str, Any]) -> bool:
    context, mode = arguments["inference_context"], getattr(utils, "InferenceMode", None)
    generating = context is not None and (mode.is_active() if mode else not model.training)
    return generating and getattr(context, "config", context).materialize_only_last_token_logits
