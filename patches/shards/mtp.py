"""Multi-token prediction, where it takes the shards of its projection and vocabulary as equal."""

from __future__ import annotations

from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from mindspeed_tp.collectives import functions
from mindspeed_tp.collectives.scope import ScopedVariable
from mindspeed_tp.collectives.sizes import sizes_on_device, uneven_features
from mindspeed_tp.layers.sharded import ShardedLayer
from mindspeed_tp_patches.engine.registry import Original, patch
from mindspeed_tp_patches.entry.models import GPT
from mindspeed_tp_patches.policy import choice

MTP = "megatron.core.transformer.multi_token_prediction"

_projection: ScopedVariable[Any] = ScopedVariable("projection")


@patch(f"{MTP}:MultiTokenPredictionLayer._concat_embeddings", reason="Notes its projection's cut.")
def project(original: Original, layer: Any, *args: Any, **kwargs: Any) -> Tensor:
    projection = getattr(layer, "eh_proj", None)
    with _projection.set(projection and choice.inside_wrappers(projection, ShardedLayer)):
        return original(layer, *args, **kwargs)


@patch(
    f"{MTP}:gather_from_tensor_model_parallel_region",
    only_here=True,
    reason="Here it gathers the projection's output, which needs no size exchange.",
)
def gather_projected(original: Original, local: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    layer = _projection.get()
    if isinstance(layer, ShardedLayer) and not layer.partition.split.even:
        return functions.gather(local, layer.partition.split, layer.tp_group, dim=-1)
    return original(local, *args, **kwargs)


@patch(
    f"{GPT}.sharded_state_dict",
    reason="It places multi-token prediction's copy of the embedding at an even offset.",
)
def embedding_copy(
    original: Original, model: Any, prefix: str = "", *args: Any, **kwargs: Any
) -> dict[str, Any]:
    described = original(model, prefix, *args, **kwargs)
    layer = model.mtp_process and choice.inside_wrappers(model.embedding, ShardedLayer)
    if isinstance(layer, ShardedLayer):
        key = f"{prefix}embedding.word_embeddings.weight"
        described[key] = layer.describe_shard(described[key], "weight")
    return described


@patch(
    f"{MTP}:_vocab_parallel_argmax",
    since="0.19",
    reason="It starts a rank's vocabulary at rank x its own width.",
)
def predictions(original: Original, logits: Tensor, tp_group: ProcessGroup, tp_size: int) -> Tensor:
    if tp_group not in uneven_features:
        return original(logits, tp_group, tp_size)
    widths = sizes_on_device(logits, -1, tp_group)
    peak, column = logits.max(dim=-1)
    best = peak.clone()
    dist.all_reduce(best, dist.ReduceOp.MAX, tp_group)
    token = (column + widths[: tp_group.rank()].sum()).where(peak == best, widths.sum())
    dist.all_reduce(token, dist.ReduceOp.MIN, tp_group)
    return token
