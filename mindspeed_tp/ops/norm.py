"""Norms that Megatron has only through Apex or TE: fused, or with a zero-centred weight."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from mindspeed_tp.backends.kernels import pointwise


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float, zero_centered: bool) -> Tensor:
    return F.layer_norm(x, weight.shape, weight + 1 if zero_centered else weight, bias, eps)


def rms_norm(x: Tensor, weight: Tensor, eps: float | None, zero_centered: bool) -> Tensor:
    eps = eps or torch.finfo(x.dtype).eps
    if not zero_centered:
        return pointwise.rms_norm(x, weight, eps)
    # Adding the one in half precision would round a small weight away.
    wide = torch.promote_types(x.dtype, torch.float32)
    return F.rms_norm(x.to(wide), weight.shape, weight.to(wide) + 1, eps).to(x.dtype)


class FusedRMSNorm(torch.nn.RMSNorm):
    returns_residual = False

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight, self.eps, zero_centered=False)


class ZeroCenteredLayerNorm(torch.nn.LayerNorm):
    returns_residual = False
    zero_centered_gamma = True  # as on TE's norms, where a framework may turn it off

    def reset_parameters(self) -> None:
        for parameter in self.parameters():
            torch.nn.init.zeros_(parameter)

    def forward(self, input: Tensor) -> Tensor:
        return layer_norm(input, self.weight, self.bias, self.eps, self.zero_centered_gamma)


class ZeroCenteredRMSNorm(torch.nn.RMSNorm):
    returns_residual = False
    zero_centered_gamma = True  # as on TE's norms, where a framework may turn it off

    def reset_parameters(self) -> None:
        torch.nn.init.zeros_(self.weight)

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight, self.eps, self.zero_centered_gamma)
