"""Loads the distributed optimizer's flat buffers from one rank's file."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import compress
from typing import Any

from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer

from mindspeed_tp_patches.engine import Call, patch
from mindspeed_tp_patches.formats.optimizers import optimizer_state


@patch(
    "megatron.core.optimizer.distrib_optimizer"
    ":DistributedOptimizer.load_parameter_state_from_dp_zero",
    reason="Its buffers may be in an older order or split. It fails on an empty bucket.",
)
def load_whole_buffers(call: Call, optimizer: DistributedOptimizer, state_dict: Any) -> None:
    if (state := optimizer_state(optimizer)) and state.stored_order:
        from mindspeed_tp_patches.migration.flat_buffers import moved_buffers

        state_dict = moved_buffers(optimizer, state.stored_order, state_dict)
    with _without_empty_buckets(optimizer):
        call(state_dict=state_dict)


@contextmanager
def _without_empty_buckets(optimizer: DistributedOptimizer) -> Iterator[None]:
    """Hides the empty buckets, which hold only a vocabulary shard with no rows."""
    with ExitStack() as stack:
        for buffer, ranges in zip(optimizer.buffers, optimizer.gbuf_ranges, strict=True):
            has_values = [bucket.grad_data.numel() > 0 for bucket in buffer.buckets]
            stack.callback(setattr, buffer, "buckets", buffer.buckets)
            stack.callback(ranges.update, dict(ranges))
            buffer.buckets = list(compress(buffer.buckets, has_values))
            ranges.update({key: list(compress(ranges[key], has_values)) for key in ranges})
        yield
