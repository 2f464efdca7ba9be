"""Compares each kernel on the device with its plain torch form in float64 on the host."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from mindspeed_tp.backends.kernels import packed_attention, pointwise
from mindspeed_tp.backends.kernels.attention import grouped_attention
from mindspeed_tp.backends.kernels.available import serves
from mindspeed_tp.backends.kernels.gemm import accumulate_weight_gradient
from mindspeed_tp.backends.kernels.optimizer import FusedAdamW, joint_norm
from mindspeed_tp.layout.queries import Document, Spans
from mindspeed_tp.ops.attention import documents
from mindspeed_tp.ops.attention.masks import CAUSAL, EVERYTHING, Grid, Window
from mindspeed_tp.ops.gemm import expert_gemm

TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 3e-2}

#: Maps a kernel's inputs to all the tensors that are compared.
Kernel = Callable[..., list[Tensor]]
# The first is longer than Ascend's 2048 x 2048 mask. The last has queries only at its end.
_DOCUMENTS = (
    Document(range(2100), (range(2100),)),
    Document(range(2100, 2101), (range(1),)),
    Document(range(2101, 2140), (range(22, 39),)),
)


def errors() -> Iterator[tuple[str, dict[torch.dtype, float]]]:
    """Yields each case's name, and its relative error in each dtype."""
    for name, (kernel, shapes) in CASES.items():
        yield name, {dtype: _error(kernel, shapes, dtype) for dtype in TOLERANCE}


def _error(kernel: Kernel, shapes: list[tuple[int, ...]], dtype: torch.dtype) -> float:
    generator = torch.Generator().manual_seed(0)
    inputs = [torch.randn(shape, generator=generator).to(dtype) for shape in shapes]
    exact = kernel(*(tensor.double() for tensor in inputs))
    found = [each.detach().cpu().double() for each in kernel(*(each.cuda() for each in inputs))]
    # An expert without tokens has a gradient of zero.
    pairs = zip(found, exact, strict=True)
    relative = [(ours - true).norm() / true.norm().clamp(min=1e-30) for ours, true in pairs]
    return torch.stack(relative).max().item()


def _and_gradients(function: Callable[..., Tensor]) -> Kernel:
    def results(*inputs: Tensor) -> list[Tensor]:
        output = function(*(tensor.requires_grad_() for tensor in inputs))
        return [output, *torch.autograd.grad(output.sin().sum(), inputs)]

    return results


def _packed(window: Window, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    rows = documents.packed_rows(_DOCUMENTS, window, query, key)
    if rows and packed_attention.fits(query, value, 0, len(_DOCUMENTS), len(key)):
        queries, keys = rows
        taken = queries.of(query), keys.of(key), keys.of(value)
        output = packed_attention.packed_attention(*taken, queries.ends, keys.ends, window, 0, 0.2)
        return output.flatten(1)

    def with_mask_matrix(q: Tensor, k: Tensor, v: Tensor, spans: Spans) -> Tensor:
        allowed = ~Grid(spans, len(k)).outside(window, q.device)[None, None]
        q, k, v = (each.permute(1, 2, 0, 3) for each in (q, k, v))
        return grouped_attention(q, k, v, allowed, False, 0, 0.2).permute(2, 0, 1, 3).flatten(2)

    query, key, value = (each[:, None] for each in (query, key, value))
    return documents.one_by_one(query, key, value, _DOCUMENTS, with_mask_matrix)[:, 0]


def _rope(interleaved: bool, x: Tensor) -> Tensor:
    angles = torch.arange(len(x) * x.size(3), device="cpu").view(len(x), 1, 1, -1).double()
    cos, sin = (each.to(x.dtype).to(x.device) for each in (angles.cos(), angles.sin()))
    return pointwise.rotate(x, cos, sin, interleaved)


def _three_experts(into_main_grad: bool, tokens: Tensor, *weights: Tensor) -> Tensor:
    return expert_gemm(tokens / 8, list(weights), [20, 0, 17], into_main_grad)


def _as_main(tensor: Tensor) -> Tensor:
    """Returns a copy in at least float32, like the optimizer's main parameters."""
    return tensor.detach().to(torch.promote_types(tensor.dtype, torch.float32), copy=True)


def _accumulated(earlier: Tensor, gradient: Tensor, input: Tensor) -> list[Tensor]:
    main_grad = _as_main(earlier)
    accumulate_weight_gradient(main_grad, gradient, input)
    return [main_grad]


def _accumulated_by_expert(tokens: Tensor, *weights: Tensor) -> list[Tensor]:
    main_grads = [_as_main(weight) for weight in weights]
    for weight, main_grad in zip(weights, main_grads, strict=True):
        vars(weight.requires_grad_())["main_grad"] = main_grad
    _three_experts(True, tokens, *weights).sin().sum().backward()
    return main_grads


def _updates(*initial: Tensor) -> list[Tensor]:
    weights = [_as_main(each).requires_grad_() for each in initial]
    optimizer = torch.optim.AdamW(weights, lr=0.1, weight_decay=0.3)
    if serves("adamw", weights[0]):
        FusedAdamW.take_over(optimizer)
    for step in range(3):
        for weight in weights:
            weight.grad = (weight.detach() + step).sin()
        optimizer.step()
    return [weight - _as_main(start) for weight, start in zip(weights, initial, strict=True)]


_causal = partial(grouped_attention, allowed=None, causal=True, dropout=0, scale=0.2)
_PACKED: list[tuple[int, ...]] = [(2118, 2, 32), (2140, 1, 32), (2140, 1, 32)]
_EXPERTS: list[tuple[int, ...]] = [(37, 72), (40, 72), (40, 72), (40, 72)]
CASES: dict[str, tuple[Kernel, list[tuple[int, ...]]]] = {
    "attention": (_and_gradients(_causal), [(2, 6, 37, 32), *[(2, 2, 37, 32)] * 2]),
    "packed-attention, causal": (_and_gradients(partial(_packed, CAUSAL)), _PACKED),
    "packed-attention, window": (_and_gradients(partial(_packed, (7, 0))), _PACKED),
    "packed-attention, two-sided": (_and_gradients(partial(_packed, (7, 3))), _PACKED),
    "packed-attention, unmasked": (_and_gradients(partial(_packed, EVERYTHING)), _PACKED),
    "rmsnorm": (_and_gradients(partial(pointwise.rms_norm, epsilon=1e-5)), [(37, 2, 72), (72,)]),
    "swiglu": (_and_gradients(pointwise.swiglu), [(37, 2, 106)]),
    "rope, halves": (_and_gradients(partial(_rope, False)), [(37, 2, 5, 24)]),
    "rope, interleaved": (_and_gradients(partial(_rope, True)), [(37, 2, 5, 24)]),
    "experts": (_and_gradients(partial(_three_experts, False)), _EXPERTS),
    "weight-gradients": (_accumulated, [(40, 72), (37, 40), (37, 72)]),
    "weight-gradients, experts": (_accumulated_by_expert, _EXPERTS),
    "adamw": (_updates, [(40, 72), (7,)]),
    "gradient-norm": (lambda *tensors: [joint_norm(tensors)], [(40, 72), (7,), (0,)]),
}
