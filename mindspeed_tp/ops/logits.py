"""Pads a model's logits with spare columns, so that they are equally wide on all ranks."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor


def spare_logit(dtype: torch.dtype) -> float:
    """Returns a logit of probability 0, whose square is still finite at a temperature of 1e-8.

    In float16 the logit itself is finite down to a temperature of 0.07.
    """
    if not dtype.is_floating_point:
        return 0
    return -(2.0**12) if dtype == torch.float16 else -(2.0**30)


def with_spare_columns(shard: Tensor, width: int) -> Tensor:
    """Pads `[..., classes]` to `[..., width]` with logits of probability 0."""
    if shard.size(-1) == width:
        return shard
    return F.pad(shard, (0, width - shard.size(-1)), value=spare_logit(shard.dtype))


def reset_spare_columns(logits: Tensor, classes: int) -> Tensor:
    """Resets the columns after `classes` to probability 0, since a soft cap raises them."""
    width = logits.size(-1)
    return logits if classes == width else with_spare_columns(logits[..., :classes], width)
