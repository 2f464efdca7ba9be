"""Saved configs name this function, so it has to stay here."""

import torch.nn.functional as F
from torch import Tensor


def tanh_gelu(x: Tensor) -> Tensor:
    return F.gelu(x, approximate="tanh")
