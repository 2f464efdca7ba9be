"""Multi-token prediction, where it works out even offsets into the vocabulary."""

from __future__ import annotations

from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from mindspeed_tp.collectives.sizes import sizes_on_device
from mindspeed_tp.layers.sharded import ShardedLayer

from . import choice
from .models import GPT
from .registry import Original, patch


@patch(
    f"{GPT}.sharded_state_dict",
    reason="It places multi-token prediction's copy of the embedding at an even offset.",
)
def embedding_copy(
    original: Original, model: Any, prefix: str = "", *args: Any, **kwargs: Any
) -> dict[str, Any]:
    described = original(model, prefix, *args, **kwargs)
    if model.mtp_process and isinstance(layer := model.embedding.word_embeddings, ShardedLayer):
        key = f"{prefix}embedding.word_embeddings.weight"
        described[key] = layer.describe_shard(described[key], "weight")
    return described


@patch(
    "megatron.core.transformer.multi_token_prediction:_vocab_parallel_argmax",
    since="0.19",
    reason="It starts a rank's vocabulary at rank x its own width.",
)
def predictions(original: Original, logits: Tensor, tp_group: ProcessGroup, tp_size: int) -> Tensor:
    if choice.features_are_even.get():
        return original(logits, tp_group, tp_size)
    widths = sizes_on_device(logits, -1, tp_group)
    peak, column = logits.max(dim=-1)
    best = peak.clone()
    dist.all_reduce(best, dist.ReduceOp.MAX, tp_group)
    token = (column + widths[: tp_group.rank()].sum()).where(peak == best, widths.sum())
    dist.all_reduce(token, dist.ReduceOp.MIN, tp_group)
    return token
