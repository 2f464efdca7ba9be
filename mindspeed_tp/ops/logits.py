"""Logits as they reach a loss: a rank's shard, a shard with spare columns, or all of them."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed import ProcessGroup

from mindspeed_tp.layout.cuts import Cut

_SAMPLED_TOKENS = 4
_PRIMES = (16777213, 16777199)  # The largest below 2**24, so float32 holds their remainders.


def with_spare_columns(shard: Tensor, width: int) -> Tensor:
    """Widened by columns that have no probability, and stay finite at a low temperature.

    Even their squares are finite at a temperature of 1e-8. In float16 they are down to 0.07.
    """
    if shard.size(-1) == width:
        return shard
    spare = -(2.0**12) if shard.dtype == torch.float16 else -(2.0**30)
    return F.pad(
        shard, (0, width - shard.size(-1)), value=spare if shard.is_floating_point() else 0
    )


def survey_entry(logits: Tensor, group: ProcessGroup) -> Tensor:
    """`[ranks, 3]`, zero but for this rank's row: its width, and two checksums of some tokens.

    An all-reduce, by sum or by maximum, completes the survey.
    """
    bits = _sample(logits).float().contiguous().view(torch.int32).flatten()
    checksum = (bits * torch.arange(1, len(bits) + 1, device=bits.device)).sum()
    survey = logits.new_zeros((group.size(), 3), dtype=torch.float32)
    survey[group.rank(), 0].fill_(logits.size(-1))
    survey[group.rank(), 1:].copy_(torch.stack([checksum % prime for prime in _PRIMES]))
    return survey


def are_whole(survey: Tensor, logits: Tensor, target: Tensor, vocabulary: Cut) -> Tensor:
    """Whether every rank has the same logits, and not a shard. It needs no host sync.

    The width alone does not tell: gathered logits may have been trimmed.
    """
    width, split, sample = logits.size(-1), vocabulary.split, _sample(logits)
    if width == split.total:
        return (survey[:, 0] == width).all()
    alike = (survey == survey[0]).all()
    # Shards are alike too if their weights are all zero, or were drawn from one seed.
    varies, holds_targets = (sample.amax(1) > sample.amin(1)).any(), (target < width).all()
    if width > split.largest:
        return alike & (varies | holds_targets)
    if width == split.largest and (split.even or vocabulary.padded):
        return alike & varies & holds_targets
    return alike & varies


def _sample(logits: Tensor) -> Tensor:
    """`[a few tokens, width]`."""
    tokens = logits.detach().reshape(-1, logits.size(-1))
    return tokens[:: max(1, len(tokens) // _SAMPLED_TOKENS)]
