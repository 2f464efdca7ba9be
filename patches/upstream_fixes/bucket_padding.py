"""Fixes `dp_reshardable` optimizer checkpoints for a bucket that is empty or ends in padding.

Both happen on a rank that holds no row of the vocabulary.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from megatron.core.dist_checkpointing.mapping import ShardedTensor
from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer

from mindspeed_tp_patches.engine import Call, patch
from mindspeed_tp_patches.upstream_fixes import permalink

OPTIMIZER = "megatron.core.optimizer.distrib_optimizer:DistributedOptimizer"


@patch(
    f"{OPTIMIZER}.get_parameter_state_dp_reshardable",
    reason="Its caller fails on an empty bucket, or drops it and so shifts the later ones.",
    upstream=permalink("core/optimizer/distrib_optimizer.py", 1610),
)
def fill_empty_buckets(call: Call, optimizer: DistributedOptimizer) -> dict:
    state = call()
    sizes = (bucket.numel_unpadded for buffer in optimizer.buffers for bucket in buffer.buckets)
    for bucket, size in zip(_buckets(state), sizes, strict=True):
        if size == 0:
            bucket.append({"gbuf_local_start": 0, "gbuf_local_end": 0, "padding": True})
    return state


@patch(
    f"{OPTIMIZER}.sharded_param_state_dp_reshardable",
    reason="Before 0.20 its last padding may reach past the end of the stored bucket.",
    upstream=permalink("core/optimizer/distrib_optimizer.py", 1617),
)
def trim_padding(call: Call, optimizer: DistributedOptimizer) -> dict:
    state = call()
    for number, bucket in enumerate(_buckets(state)):
        last = bucket[-1] if bucket else {}
        pieces = [each for each in last.values() if isinstance(each, ShardedTensor)]
        for piece in pieces:
            piece.data = piece.data[: piece.global_shape[0] - piece.global_offset[0]]
            piece.local_shape = tuple(piece.data.shape)
        if last and not pieces:  # A load would drop an entry that reads nothing.
            sizes = state["per_bucket_numel"]
            last["filler"] = replace(sizes, key=f"{sizes.key}.filler_{number}", data=None)
    return state


def _buckets(state: dict) -> Iterator[list[dict[str, Any]]]:
    """Yields every bucket of a state that is nested as `state[buffer index][dtype][bucket]`."""
    for key, buffer in state.items():
        if isinstance(key, int):
            yield from (bucket for buckets in buffer.values() for bucket in buckets)
