"""Causal attention on the CPU for only the last queries of a sequence, with no mask tensor."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

_aten = torch.ops.aten


def fits(query: Tensor, key: Tensor, value: Tensor, dropout: float) -> bool:
    """Whether `LateQueries` can take these inputs. With dropout, the CPU has no fused kernel."""
    alike = all(each.dtype == query.dtype and each.stride(-1) == 1 for each in (query, key, value))
    return query.is_cpu and alike and not dropout


class LateQueries(torch.autograd.Function):
    """Attends to the earlier keys without a mask, and causally to the queries' own keys.

    Inputs are `[batch, heads, sequence, size]`. The two outputs are weighted by their sums of
    exponentials. The kernel's backward runs on each part, with the merged output and log-sum-exp.
    """

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        (earlier, earlier_lse), (own, own_lse) = (
            _aten._scaled_dot_product_flash_attention_for_cpu(query, k, v, 0.0, causal, scale=scale)
            for k, v, causal in _parts(query, key, value)
        )
        lse = torch.logaddexp(earlier_lse, own_lse)
        own_weight = (own_lse - lse).exp()[..., None]
        output = earlier.to(lse.dtype).lerp_(own.to(lse.dtype), own_weight).to(query.dtype)
        ctx.save_for_backward(query, key, value, output, lse)
        ctx.scale = scale
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, lse = ctx.saved_tensors
        (earlier_q, earlier_k, earlier_v), (own_q, own_k, own_v) = (
            _aten._scaled_dot_product_flash_attention_for_cpu_backward(
                gradient, query, k, v, output, lse, 0.0, causal, scale=ctx.scale
            )
            for k, v, causal in _parts(query, key, value)
        )
        keys, values = torch.cat([earlier_k, own_k], 2), torch.cat([earlier_v, own_v], 2)
        return earlier_q.add_(own_q), keys, values, None


def _parts(query: Tensor, key: Tensor, value: Tensor) -> list[tuple[Tensor, Tensor, bool]]:
    sizes = [key.size(2) - query.size(2), query.size(2)]
    return list(zip(key.split(sizes, 2), value.split(sizes, 2), (False, True), strict=True))
