"""A brief run in bf16 on two ranks, which reaches a GPU's fused kernels. ci/gpu_report runs it."""

import pytest

from tests_extend.harness.cases import BF16, LLAMA, MOE, Case, Parallel
from tests_extend.harness.load_balancing import SHARE
from tests_extend.harness.training import gradient_error, oracle, train

pytestmark = pytest.mark.parity
BASE = Case(hidden=64, head_size=64, ffn=152, lengths=(141,), steps=1, named_weights=True)
PADDED = {"MINDSPEED_TP_COLLECTIVES": "padded"}  # also where ranks share a GPU over gloo
PACKED = {"batch": 1, "packs": (((70, 70), (3, 3), (68, 68)),)}
# Each token visits all experts, so that rounding cannot send it to another.
EXPERTS = MOE | {"moe_ffn_hidden_size": 40, "moe_router_topk": 4}
CASES = {
    "dense": (BASE.but(config=LLAMA), {}),
    "biases and a window": (BASE.but(config={"window_size": (30, 0)}), {}),
    "packed": (BASE.but(config=LLAMA, **PACKED), {}),
    "balanced": (BASE.but(config=LLAMA), SHARE),
    "balanced and packed": (BASE.but(config=LLAMA, **PACKED), SHARE),
    "experts": (BASE.but(config=EXPERTS), {}),
}


def assert_rounds_like_stock(case, parallel):
    apart = case.but(documents="apart" if case.packs else None)
    run = train(case.but(config=BF16), parallel)
    ours, stocks = (gradient_error(e, oracle(apart)) for e in (run, oracle(apart.but(config=BF16))))
    assert run.unaligned
    assert ours <= 2 * stocks < 0.2


@pytest.mark.parametrize("name", CASES)
def test_gradients_are_at_most_twice_as_far_from_float32_as_stocks(name):
    case, environment = CASES[name]
    assert_rounds_like_stock(case, Parallel(2, sequence=True, environment=PADDED | environment))
