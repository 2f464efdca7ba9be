"""Compares each kernel on the device with its plain torch form in float64 on the host."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from mindspeed_tp import environment
from mindspeed_tp.backends import current_backend
from mindspeed_tp.backends.kernels import pointwise
from mindspeed_tp.backends.kernels.available import serves
from mindspeed_tp.backends.kernels.gemm import accumulate_weight_gradient
from mindspeed_tp.backends.kernels.optimizer import FusedAdamW, joint_norm
from mindspeed_tp.cli.doctor import attention
from mindspeed_tp.cli.doctor.findings import Finding
from mindspeed_tp.ops.gemm import expert_gemm

TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 3e-2}

#: Maps a kernel's inputs to all the tensors that are compared.
Kernel = Callable[..., list[Tensor]]


def names() -> list[str]:
    return [*attention.CASES, *CASES]


def errors_of(name: str) -> dict[torch.dtype, float]:
    """Returns a case's largest relative error in each dtype."""
    device = current_backend().device
    if name in CASES:
        return {dtype: _error(*_results(*CASES[name], dtype, device)) for dtype in TOLERANCE}
    case = attention.CASES[name]
    return {dtype: _error(*attention.results(case, dtype, device)) for dtype in TOLERANCE}


def finding(name: str, errors: dict[torch.dtype, float]) -> Finding:
    detail = "off by " + ", ".join(f"{error:.0e} in {dtype}" for dtype, error in errors.items())
    passed = all(error <= TOLERANCE[dtype] for dtype, error in errors.items())
    if not passed and (op := name.partition(",")[0]) in environment.KERNELS:
        detail += f"; {environment.PLAIN}={op} turns this kernel off"
    return Finding.of_check(name, detail, passed)


def _results(
    kernel: Kernel, shapes: list[tuple[int, ...]], dtype: torch.dtype, device: str
) -> tuple[list[Tensor], list[Tensor]]:
    generator = torch.Generator().manual_seed(0)
    inputs = [torch.randn(shape, generator=generator).to(dtype) for shape in shapes]
    exact = kernel(*(each.double() for each in inputs))
    return kernel(*(each.to(device) for each in inputs)), exact


def _error(found: list[Tensor], exact: list[Tensor]) -> float:
    pairs = zip((each.detach().cpu().double() for each in found), exact, strict=True)
    # An expert without tokens has a gradient of zero.
    relative = [(ours - true).norm() / true.norm().clamp(min=1e-30) for ours, true in pairs]
    return torch.stack(relative).max().item()


def _and_gradients(function: Callable[..., Tensor]) -> Kernel:
    def results(*inputs: Tensor) -> list[Tensor]:
        output = function(*(tensor.requires_grad_() for tensor in inputs))
        return [output, *torch.autograd.grad(output.sin().sum(), inputs)]

    return results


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


_EXPERTS: list[tuple[int, ...]] = [(37, 72), (40, 72), (40, 72), (40, 72)]
CASES: dict[str, tuple[Kernel, list[tuple[int, ...]]]] = {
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
