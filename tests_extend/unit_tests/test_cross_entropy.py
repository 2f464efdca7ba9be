from itertools import product

import pytest
import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel

from mindspeed_tp.layers import cross_entropy
from mindspeed_tp.layout import Split
from mindspeed_tp_patches import stock_megatron
from tests_extend.commons import assert_close, use_parallel
from tests_extend.harness.counting import CollectiveCounter
from tests_extend.harness.ranks import run_on
from tests_extend.unit_tests.common import DistributedTest

pytestmark = pytest.mark.parity
widths = pytest.mark.parametrize("sizes", [(4, 4, 4), (5, 1, 7)])


def problem(classes, dtype=torch.float32, tokens=11):
    generator = torch.Generator().manual_seed(0)
    logits = 5 * torch.randn(tokens, 3, classes, generator=generator, dtype=dtype)
    target = torch.randint(classes, (tokens, 3), generator=generator)
    return logits.cuda(), target.cuda()


def shard(tensor, sizes):
    return tensor.detach().split(list(sizes), -1)[torch.distributed.get_rank()].clone()


class TestCrossEntropy(DistributedTest):
    world_size = 3

    @widths
    @pytest.mark.parametrize(
        ("dtype", "tolerance"), [(torch.float32, 2e-6), (torch.float64, 1e-14)]
    )
    def test_equals_torch(self, sizes, dtype, tolerance):
        use_parallel()
        logits, target = problem(sum(sizes), dtype)
        for weighted, ignored, smoothing, reduction in product(
            (False, True), (-100, 2), (0.0, 0.2), ("none", "mean", "sum")
        ):
            weight = torch.rand(sum(sizes), dtype=dtype).cuda() if weighted else None
            labels = target.clone()
            labels[::4] = ignored
            options = {
                "ignore_index": ignored,
                "label_smoothing": smoothing,
                "reduction": reduction,
            }
            whole, local = logits.clone().requires_grad_(), shard(logits, sizes).requires_grad_()
            expected = F.cross_entropy(whole.movedim(-1, 1), labels, weight, **options)
            gradient = torch.rand(expected.shape, dtype=dtype).cuda()
            expected.backward(gradient)

            with CollectiveCounter() as counter:
                loss = cross_entropy(local, labels, weight, **options)
                assert counter.take() == {"all_reduce": 2}
                loss.backward(gradient)
                assert counter.take() == {}
            assert loss.dtype == dtype
            assert torch.equal(local, shard(logits, sizes))
            assert_close(loss, expected, tolerance)
            error = (local.grad - shard(whole.grad, sizes)).abs().max()
            assert error <= tolerance * whole.grad.abs().max()

    def test_large_bfloat16_logits_with_banned_classes(self):
        use_parallel()
        sizes = Split.balanced(50257, 3).sizes
        logits, target = problem(50257, torch.bfloat16)
        logits[..., : sizes[0]] = -torch.inf
        target = target.clamp(min=sizes[0])
        local, whole = shard(logits, sizes).requires_grad_(), logits.float().requires_grad_()
        loss, expected = cross_entropy(local, target), F.cross_entropy(whole.movedim(-1, 1), target)
        (loss + expected).backward()
        assert_close(loss, expected)
        assert_close(local.grad, shard(whole.grad, sizes), 2**-8)

    def test_bad_input(self):
        use_parallel()
        logits, target = problem(4)
        with pytest.raises(ValueError, match="'average'"):
            cross_entropy(logits, target, reduction="average")
        with pytest.raises(ValueError, match="vocabulary is the last dimension"):
            cross_entropy(logits, target.t())
        if logits.device.type == "cpu":  # elsewhere these end the process, as torch's own do
            with pytest.raises(IndexError, match="Target 12 is outside the vocabulary of 12"):
                cross_entropy(logits, torch.full_like(target, 12))
            with pytest.raises(RuntimeError, match="weight has 4 entries"):
                cross_entropy(logits, target, torch.ones(4))


def megatron_loss(sizes, smoothing):
    use_parallel()
    logits, target = problem(sum(sizes))
    target[0] = -100  # scripts mask these afterwards
    local = shard(logits, sizes).requires_grad_()
    loss = tensor_parallel.vocab_parallel_cross_entropy(local.clone(), target, smoothing)
    loss.sum().backward()
    return loss.detach().cpu(), local.grad.cpu()


def stock_loss(sizes, smoothing):
    with stock_megatron():
        return megatron_loss(sizes, smoothing)


@widths
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_megatrons_function_equals_one_rank(sizes, smoothing):
    ((expected, gradient),) = run_on(1, stock_loss, [sum(sizes)], smoothing)
    losses, gradients = zip(*run_on(3, megatron_loss, sizes, smoothing), strict=True)
    for loss in losses:
        assert_close(loss, expected, 2e-6)
    assert_close(torch.cat(gradients, -1), gradient, 2e-6)


def test_megatrons_function_is_exact_on_even_shards():
    ours, stock = (run_on(3, loss, (4, 4, 4), 0.0) for loss in (megatron_loss, stock_loss))
    torch.testing.assert_close(ours, stock, rtol=0, atol=0)
