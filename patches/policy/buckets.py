"""The distributed optimizer's buckets. One is empty if it has only a shard with no rows."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import compress

from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer


@contextmanager
def without_empty_ones(optimizer: DistributedOptimizer) -> Iterator[None]:
    """Hides them from Megatron's per-rank formats, which assert that each bucket has values."""
    with ExitStack() as stack:
        for buffer, ranges in zip(optimizer.buffers, optimizer.gbuf_ranges, strict=True):
            has_values = [bucket.grad_data.numel() > 0 for bucket in buffer.buckets]
            stack.callback(setattr, buffer, "buckets", buffer.buckets)
            stack.callback(ranges.update, dict(ranges))
            buffer.buckets = list(compress(buffer.buckets, has_values))
            ranges.update({key: list(compress(ranges[key], has_values)) for key in ranges})
        yield
