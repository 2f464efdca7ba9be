"""The fused router, DeepEP, and the router's padding for FP8."""

import sys

import pytest
from megatron.core.transformer.moe.fused_a2a import HAVE_DEEP_EP

from mindspeed_tp.backends import current_backend
from tests_extend.harness.cases import BF16, FULL_RECOMPUTE, Parallel
from tests_extend.harness.ranks import run_on
from tests_extend.harness.training import assert_same_training, gradient_error, oracle, train
from tests_extend.system_tests.te import MARKS
from tests_extend.system_tests.te.test_fp8 import EXPERTS, FIRST_STEP, FP8
from tests_extend.system_tests.test_expert_options import (
    BASE,
    BIASED,
    CAPACITY,
    FIELDS,
    FLEX,
    LAYOUTS,
    with_log,
)

pytestmark = MARKS
TE = BASE.but(te_spec=True, hidden=40, config={"moe_grouped_gemm": True})
FUSED = dict.fromkeys(FIELDS & {"moe_router_fusion", "moe_router_aux_loss_fusion"}, True)
GROUPS = {"moe_router_num_groups": 2, "moe_router_group_topk": 1}
SEQUENCE_LOSS = {"moe_router_load_balancing_type": "seq_aux_loss"}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("config", [{}, BIASED | GROUPS | SEQUENCE_LOSS], ids=["Qwen", "DeepSeek"])
def test_the_fused_router_gives_the_plain_ones_results(config, layout):
    changes, parallel = LAYOUTS[layout]
    case = TE.but(config=config, **changes)
    assert_same_training(train(case.but(config=FUSED), parallel), oracle(case))


needs_deepep = pytest.mark.skipif(not HAVE_DEEP_EP, reason="needs DeepEP")
TWO = Parallel(2, sequence=True)
ON_DEEPEP = {
    "split experts": ({}, TWO),
    "whole experts, recomputed": (
        {"config": FULL_RECOMPUTE},
        Parallel(2, sequence=True, ep=2, expert_tp=1),
    ),
    "both, on replicas of other lengths": (
        {"lengths": (13, 6)},
        Parallel(2, dp=2, sequence=True, ep=2),
    ),
    "a rank with no token": ({"lengths": (1,)}, TWO),
    "capacity": ({"config": CAPACITY, "routed_on": 2}, TWO),
    "latent": ({"config": {"moe_latent_size": 8}}, TWO),
}


def dispatches():
    return sys.modules["deep_ep"].Buffer.dispatches


@needs_deepep
@pytest.mark.skipif(not current_backend().is_host, reason="DeepEP itself takes no float32.")
@pytest.mark.parametrize("name", ON_DEEPEP)
def test_deepep(name):
    changes, parallel = ON_DEEPEP[name]
    case, before = TE.but(**changes), run_on(parallel.world_size, dispatches)
    assert_same_training(train(case.but(config=FLEX), parallel), oracle(case))
    assert run_on(parallel.world_size, dispatches) > before


@needs_deepep
def test_deepep_in_bf16():
    """Each token goes to all experts, since rounding would otherwise change some routes."""
    exact = TE.but(hidden=256, config={"moe_router_topk": 4, "moe_router_dtype": "fp32"})
    run, lines = with_log(exact.but(config=BF16 | FLEX), TWO)
    stocks = gradient_error(oracle(exact.but(config=BF16)), oracle(exact))
    assert gradient_error(run, oracle(exact)) <= 2 * stocks
    assert not lines


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_routers_padding_changes_no_result(layout):
    """Its routes have the probability 0. With scales of 1, the first step is exact."""
    changes, parallel = LAYOUTS[layout]
    case = FP8.but(config=EXPERTS | {"moe_grouped_gemm": True}, steps=1, **changes | {"batch": 16})
    if parallel.ep > 1:  # Delayed scaling needs equal counts.
        case = case.but(config={"fp8_recipe": "tensorwise"})
    padded = train(case.but(config={"moe_router_padding_for_quantization": True}), parallel)
    assert gradient_error(padded, train(case, parallel)) < FIRST_STEP
