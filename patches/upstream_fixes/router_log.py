"""Fixes the logged router losses when a pipeline stage has no experts.

Stock sums the values over the stages, and then over the groups that this stage's routers named.
A stage without routers knows no group, and logs a fraction. These patches swap the two steps.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.transformer.moe import moe_utils
from torch import Tensor

from mindspeed_tp_patches.engine import Call, patch, versions
from mindspeed_tp_patches.upstream_fixes import permalink

REASON = "A pipeline stage with no experts logs the losses of one rank's tokens."


@patch(
    "megatron.core.transformer.moe.moe_logging:MoEMetricsTracker._sync_metrics",
    releases=versions.HAS_MOE_METRICS_TRACKER,
    part="MoE",
    reason=REASON,
    upstream=permalink("core/transformer/moe/moe_logging.py", 272, "0.18.2"),
)
def reduce_metrics(call: Call, tracker: Any, metric_names: list[str]) -> None:
    for name in metric_names:
        if name in tracker.metrics:
            _reduce_within_stage(vars(tracker.metrics[name]))
    call()


@patch(
    "megatron.core.transformer.moe.moe_utils:reduce_aux_losses_tracker_across_ranks",
    releases=versions.HAS_MOE_LOSS_TRACKER,
    part="MoE",
    reason=REASON,
    upstream=permalink("core/transformer/moe/moe_utils.py", 939),
)
def reduce_tracker(call: Call, track_names: list[str] | None, pg_collection: Any = None) -> None:
    tracker = moe_utils.get_moe_layer_wise_logging_tracker()
    for name in tracker if track_names is None else track_names:
        entry = tracker[name]
        # 0.16 and 0.17 average over data-parallel ranks only if the entry has a reduce_group.
        averages = entry.get("reduce_group") is not None and not entry.get("reduce_group_has_dp")
        _reduce_within_stage(entry)
        if averages and not versions.LOSS_TRACKER_ALWAYS_AVERAGES.hold():
            group = pg_collection.dp if pg_collection else parallel_state.get_data_parallel_group()
            dist.all_reduce(entry["values"], dist.ReduceOp.AVG, group)
    call()


@patch(
    "megatron.core.transformer.moe.moe_utils:track_moe_metrics",
    releases=versions.LOSS_TRACKER_FORGETS_MTP,
    part="MoE",
    reason="A pipeline stage with no experts allocates no entries for MTP, so the sum hangs.",
    upstream=permalink("core/transformer/moe/moe_utils.py", 998),
)
def allocate_mtp_entries(
    call: Call,
    force_initialize: bool,
    track_names: list[str] | None,
    num_layers: int,
    mtp_num_layers: int | None,
) -> None:
    if force_initialize and track_names and mtp_num_layers:
        tracker = moe_utils.get_moe_layer_wise_logging_tracker()
        for name in set(track_names) - tracker.keys():
            tracker[name] = {"values": torch.zeros(num_layers + mtp_num_layers, device="cuda")}
    call()


def _reduce_within_stage(entry: dict[str, Any]) -> None:
    """Reduces an entry over its groups, and clears them so that stock does not reduce it again."""
    values: Tensor = entry["values"]
    for key, operation in (("reduce_group", dist.ReduceOp.SUM), ("avg_group", dist.ReduceOp.AVG)):
        if (group := entry.get(key)) is not None:
            dist.all_reduce(values, operation, group)
            entry[key] = None
