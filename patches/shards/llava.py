"""Lets LLaVA scatter a sequence of any length. Its two towers need no patches of their own."""

from __future__ import annotations

from typing import Any

from mindspeed_tp_patches.engine import Call, patch, versions


@patch(
    "megatron.core.models.multimodal.llava_model:LLaVAModel._process_embedding_token_parallel",
    releases=versions.LLAVA_NEEDS_AN_EVEN_SEQUENCE,
    part="LLaVA",
    reason="It asserts that the sequence of pictures and text divides.",
)
def scatter_any_length(call: Call, model: Any) -> tuple:
    ranks, model.tensor_model_parallel_size_lm = model.tensor_model_parallel_size_lm, 1
    try:
        return call()
    finally:
        model.tensor_model_parallel_size_lm = ranks
