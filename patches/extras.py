"""The tanh form of GELU. Saved configs refer to it by this module path, so it must not move."""

import torch.nn.functional as F
from torch import Tensor


def tanh_gelu(x: Tensor) -> Tensor:
    return F.gelu(x, approximate="tanh")
