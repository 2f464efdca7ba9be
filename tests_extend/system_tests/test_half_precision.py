"""In half precision, uneven shards may have at most twice the error of stock's even ones."""

import pytest
import torch

from tests_extend.harness.cases import BF16, EVEN, FP16, Parallel
from tests_extend.harness.training import gradient_error, oracle, train

pytestmark = pytest.mark.parity


@pytest.mark.parametrize(
    ("config", "optimizer"), [(BF16, {}), (FP16, {"initial_loss_scale": 128})], ids=["bf16", "fp16"]
)
@pytest.mark.parametrize("pp", [1, 2])
def test_error_is_that_of_even_shards(config, optimizer, pp):
    case = EVEN.but(config=config, optimizer=optimizer, lengths=(16, 20, 8), named_weights=True)
    expected = oracle(case)
    even = train(case, Parallel(4, stock=True))
    uneven = train(case, Parallel(3, pp=pp, sequence=True))
    assert uneven.unaligned
    assert gradient_error(uneven, expected) <= 2 * gradient_error(even, expected)
    rounding = torch.finfo(config["params_dtype"]).eps
    assert uneven.losses == pytest.approx(expected.losses, rel=rounding)
