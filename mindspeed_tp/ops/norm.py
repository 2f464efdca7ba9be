"""Norms that Megatron has only through Apex or TE: fused, or with the weight stored less one."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from mindspeed_tp.backends import kernels


class FusedRMSNorm(torch.nn.RMSNorm):
    returns_residual = False

    def forward(self, x: Tensor) -> Tensor:
        return kernels.rms_norm(x, self.weight, self.eps or torch.finfo(x.dtype).eps)


class ZeroCenteredLayerNorm(torch.nn.LayerNorm):
    returns_residual = False

    def reset_parameters(self) -> None:
        for parameter in self.parameters():
            torch.nn.init.zeros_(parameter)

    def forward(self, input: Tensor) -> Tensor:
        return F.layer_norm(input, self.normalized_shape, self.weight + 1, self.bias, self.eps)


class ZeroCenteredRMSNorm(torch.nn.RMSNorm):
    returns_residual = False

    def reset_parameters(self) -> None:
        torch.nn.init.zeros_(self.weight)

    def forward(self, x: Tensor) -> Tensor:
        # Adding the one in half precision would round a small weight away.
        wide = torch.promote_types(x.dtype, torch.float32)
        scale = self.weight.to(wide) + 1
        return F.rms_norm(x.to(wide), self.normalized_shape, scale, self.eps).to(x.dtype)
