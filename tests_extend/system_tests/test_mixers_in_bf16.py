"""Mixers in bf16 on their kernels. Those are real on a GPU that has them, and else stand-ins."""

import pytest

from tests_extend.harness.cases import Parallel
from tests_extend.system_tests.te import MARKS
from tests_extend.system_tests.test_bf16 import PACKED, assert_rounds_like_stock
from tests_extend.system_tests.test_gated_delta_net import with_heads
from tests_extend.system_tests.test_mamba import hybrid

pytestmark = MARKS
HEAD_SIZES = {"linear_key_head_dim": 64, "linear_value_head_dim": 64}
MIXERS = {
    "Mamba": hybrid(3, 9, "MM", size=32),
    "Mamba with whole groups": hybrid(2, 4, "MM", size=32),
    "Gated DeltaNet": with_heads(3, 9).but(config=HEAD_SIZES),
}


@pytest.mark.parametrize("packs", [(), PACKED["packs"]], ids=["one document", "packed"])
@pytest.mark.parametrize("name", MIXERS)
def test_gradients_are_at_most_twice_as_far_from_float32_as_stocks(name, packs):
    case = MIXERS[name].but(batch=1, lengths=(141,), steps=1, packs=packs)
    assert_rounds_like_stock(case, Parallel(2, sequence=True, kernels=True))
