"""Validates token ids. A shard ignores ids outside its range, so a bad one would go unnoticed."""

import torch
from torch import Tensor

from mindspeed_tp.backends import backend_of


def require_in_vocabulary(ids: Tensor, size: int | Tensor, what: str) -> None:
    valid = (ids >= 0) & (ids < size)
    if backend_of(ids).asserts_on_device:
        # As in torch's own kernels: an assertion on the device, and no host sync.
        torch._assert_async(valid.all())
    elif not valid.all():
        raise IndexError(
            f"{what} {int(ids[~valid][0])} is outside the vocabulary of {int(size)}. "
            "Check that the tokenizer and the model's vocabulary size belong together."
        )
