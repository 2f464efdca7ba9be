"""The spare columns that make a model's logits equally wide on all ranks."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor


def with_spare_columns(shard: Tensor, width: int) -> Tensor:
    """Widens `[..., classes]` by columns that have no probability.

    Even their squares are finite at a temperature of 1e-8. In float16 they are down to 0.07.
    """
    if shard.size(-1) == width:
        return shard
    spare = -(2.0**12) if shard.dtype == torch.float16 else -(2.0**30)
    return F.pad(
        shard, (0, width - shard.size(-1)), value=spare if shard.is_floating_point() else 0
    )


def reset_spare_columns(logits: Tensor, classes: int) -> Tensor:
    """Takes all probability from the columns after `classes`, which a soft cap may have lifted."""
    width = logits.size(-1)
    return logits if classes == width else with_spare_columns(logits[..., :classes], width)
