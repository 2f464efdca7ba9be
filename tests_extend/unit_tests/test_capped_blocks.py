"""The blocks of capped attention, which the backward pass computes a second time."""

import torch

from benchmarks.memory import LiveTensors
from mindspeed_tp.ops.attention.soft_cap import capped_attention


def test_the_backward_pass_drops_what_the_forward_pass_dropped():
    def attend(*tensors):
        torch.manual_seed(0)
        return capped_attention(2.0, *tensors, None, True, 0.5, 0.3)

    query, key, value = (torch.randn(1, heads, 300, 4, requires_grad=True) for heads in (2, 1, 1))
    output, weights = attend(query, key, value), torch.randn(1, 2, 300, 4)
    (gradient,) = torch.autograd.grad(output, value, weights)
    # The output is linear in the values.
    torch.testing.assert_close(
        (gradient * value).sum(), (output * weights).sum(), rtol=1e-4, atol=1e-3
    )


def test_memory_is_linear_in_the_length():
    peaks = []
    for length in (1024, 4096):
        inputs = [torch.randn(1, 1, length, 4, requires_grad=True) for _ in range(3)]
        with LiveTensors() as memory:
            capped_attention(2.0, *inputs, None, True, 0.0, 0.3).sum().backward()
        peaks.append(memory.peak)
    assert peaks[1] < 4.5 * peaks[0]
