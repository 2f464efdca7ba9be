"""Compares each of a model's tensors with the oracle's, against that tensor's largest entry.

Where terms cancel, as in the gradient of a key's bias, that entry may be mere rounding error. The
oracle shows which tensors those are: they change when it is run again with other rounding.
"""

from functools import cache

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests_extend.commons import assert_close

#: The seeds of the oracle's further runs.
SEEDS = range(4)
#: A tensor may be off by this many times what it changes by in those runs.
MARGIN = 4

_SUMS = {"mm", "bmm", "addmm", "baddbmm", "_softmax"}


class OtherRounding(TorchDispatchMode):
    """Moves the float32 results of products and softmaxes by one rounding error, at random."""

    def __init__(self, seed):
        super().__init__()
        self.generator = torch.Generator().manual_seed(seed)

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if function.overloadpacket.__name__ in _SUMS and result.dtype == torch.float32:
            signs = 2 * torch.randint(2, result.shape, generator=self.generator) - 1
            result.mul_(1 + signs.to(result) * torch.finfo(torch.float32).eps)
        return result


def assert_each_close(ours, theirs, rerun=None, tolerance=2e-5, label=""):
    """Takes two dicts of tensors. `rerun(seed)` gives the oracle's under `OtherRounding(seed)`.

    It is only called for a tensor that is off by more than `tolerance` of its largest entry.
    """
    assert ours.keys() == theirs.keys(), label
    rerun = rerun and cache(rerun)
    for name, expected in theirs.items():
        scale = _largest(expected)
        comparable = rerun and ours[name].shape == expected.shape
        if comparable and _largest(ours[name] - expected) > tolerance * scale:
            rounding = max(_largest(rerun(seed)[name] - expected) for seed in SEEDS)
            # An oracle that is unstable, say from a tie in a router, must not excuse everything.
            scale = min(MARGIN * rounding / tolerance, max(map(_largest, theirs.values())))
        assert_close(ours[name], expected, tolerance, f"{label} {name}".strip(), scale)


def _largest(tensor):
    return tensor.abs().max().item() if tensor.numel() else 0.0
