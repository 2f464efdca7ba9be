"""Mixtures of experts against stock Megatron on one rank, the router's gradients included."""

import pytest

from tests_extend.harness.cases import EVEN, FULL_RECOMPUTE, MOE, Case, Parallel
from tests_extend.harness.training import (
    assert_matches_one_rank,
    assert_same_training,
    oracle,
    train,
)

pytestmark = [pytest.mark.parity, pytest.mark.by_version]
EXPERTS = Case(config=MOE)
EVEN_EXPERTS = EVEN.but(config=MOE | {"moe_ffn_hidden_size": 20})
STOCK = Parallel(stock=True)
ALLGATHER = {"moe_token_dispatcher_type": "allgather"}
SHARED = {"moe_shared_expert_intermediate_size": 23}
either_dispatcher = pytest.mark.parametrize("kind", [{}, ALLGATHER], ids=["alltoall", "allgather"])

FEATURES = {
    "shared expert": SHARED | {"moe_shared_expert_gate": True},
    "overlapped shared expert": SHARED | {"moe_shared_expert_overlap": True},
    "dense layers between": {"moe_layer_freq": [0, 1]},
    "ungated": {"gated_linear_unit": False},
    "top 1": {
        "moe_router_topk": 1,
        "moe_router_pre_softmax": True,
        "moe_apply_probs_on_input": True,
    },
    "all auxiliary losses": {
        "moe_router_load_balancing_type": ["aux_loss", "seq_aux_loss", "global_aux_loss"],
        "moe_aux_loss_coeff": [0.3, 0.4, 0.5],
    },
    "expert bias and groups": {
        "moe_router_score_function": "sigmoid",
        "moe_router_enable_expert_bias": True,
        "moe_router_bias_update_rate": 0.05,
        "moe_router_num_groups": 2,
        "moe_router_group_topk": 1,
        "moe_router_topk_scaling_factor": 2.0,
        "moe_router_dtype": "fp32",
    },
    "recomputed": {"recompute_granularity": "selective", "recompute_modules": ["moe"]},
    "fully recomputed": FULL_RECOMPUTE | ALLGATHER,
}


@either_dispatcher
@pytest.mark.parametrize(
    "parallel",
    [
        Parallel(2, sequence=True),
        Parallel(2, sequence=True, expert_tp=1),
        Parallel(2, sequence=True, expert_tp=1, ep=2),
        Parallel(2, dp=2, sequence=True, ep=2),
        Parallel(4, sequence=True, expert_tp=2, ep=2),
        Parallel(2, dp=2, sequence=True, expert_tp=4),
    ],
    ids=[
        "tp",
        "whole experts",
        "ep within tp",
        "ep across dp",
        "ep x expert tp",
        "wider expert tp",
    ],
)
def test_layouts(parallel, kind):
    case = EXPERTS.but(lengths=(13, 10), named_weights=True, config=kind)
    assert assert_matches_one_rank(case, parallel).unaligned


@pytest.mark.parametrize("feature", FEATURES)
def test_features(feature):
    case = EXPERTS.but(lengths=(13, 7), config=FEATURES[feature])
    assert_matches_one_rank(case, Parallel(3, sequence=True))


def test_whole_experts_with_biases():
    case = EXPERTS.but(named_weights=True, config={"add_bias_linear": True})
    assert_matches_one_rank(case, Parallel(2, sequence=True, expert_tp=1, ep=2))


@pytest.mark.brief
@pytest.mark.parametrize("per_token", [False, True], ids=["mean", "per token"])
@pytest.mark.parametrize("masked", [False, True], ids=["full", "padded"])
@pytest.mark.parametrize("case", [EXPERTS, EVEN_EXPERTS], ids=["uneven", "even"])
def test_losses_count_the_true_tokens(case, masked, per_token):
    config = FEATURES["all auxiliary losses"] | {"calculate_per_token_loss": per_token}
    assert_matches_one_rank(
        case.but(padding_mask=masked, config=config), Parallel(4, sequence=True)
    )


@pytest.mark.brief
@pytest.mark.parametrize(
    ("case", "per_token"),
    [
        (EXPERTS, False),
        (EXPERTS.but(lengths=(2, 13)), True),
        (EXPERTS.but(padding_mask=True), True),
        (EVEN_EXPERTS.but(heads=6, groups=3, config={"moe_ffn_hidden_size": 24}), False),
        (EXPERTS.but(config={"mtp_num_layers": 1}), False),
    ],
    ids=["13 tokens", "a rank with no token", "padding", "all divides", "mtp"],
)
def test_the_log_has_one_ranks_losses(case, per_token):
    config = FEATURES["all auxiliary losses"] | {"calculate_per_token_loss": per_token}
    case = case.but(steps=1, layers=1, config=config)
    expected = train(case, STOCK, log=True)
    assert len(expected.logged) >= 4 and all(expected.logged.values())
    assert_same_training(train(case, Parallel(3, sequence=True), log=True), expected)


@pytest.mark.brief
@pytest.mark.parametrize(
    "config",
    [{"moe_layer_freq": [1, 0]}, {"moe_layer_freq": [0, 1], "mtp_num_layers": 1}],
    ids=["the last", "the first, with mtp"],
)
def test_the_log_of_a_stage_with_no_experts(config):
    case = EXPERTS.but(steps=1, named_weights=True, config=config)
    runs = (train(case, each, log=True) for each in (Parallel(2, pp=2, sequence=True), STOCK))
    assert_same_training(*runs)


@either_dispatcher
def test_stocks_layers_on_an_uneven_sequence(kind):
    case = EVEN_EXPERTS.but(lengths=(13, 12), config=kind)
    assert not assert_matches_one_rank(case, Parallel(2, sequence=True)).unaligned


@pytest.mark.parametrize("change", [{"moe_ffn_hidden_size": 19}, SHARED], ids=["routed", "shared"])
def test_one_uneven_width(change):
    parallel = Parallel(2, sequence=True)
    assert assert_matches_one_rank(EVEN_EXPERTS.but(config=change), parallel).unaligned


def test_experts_that_divide_are_stock_bit_for_bit():
    case = EVEN_EXPERTS.but(config=ALLGATHER)
    runs = (train(case, Parallel(2, sequence=True, stock=stock)) for stock in (False, True))
    assert_same_training(*runs, 0)


@either_dispatcher
@pytest.mark.parametrize(
    "feature", ["shared expert", "all auxiliary losses", "expert bias and groups"]
)
def test_fewer_tokens_than_ranks(feature, kind):
    case = EXPERTS.but(lengths=(3, 1), config=FEATURES[feature] | kind)
    assert_matches_one_rank(case, Parallel(4, sequence=True))


def test_experts_that_get_no_token():
    case = EXPERTS.but(batch=1, lengths=(2, 3), named_weights=True, config={"num_moe_experts": 16})
    assert_matches_one_rank(case, Parallel(2, dp=2, sequence=True, ep=2))


def test_a_script_written_for_tes_grouped_experts():
    asked = EXPERTS.but(te_spec=True, config={"moe_grouped_gemm": True})
    assert_same_training(train(asked, Parallel(2, sequence=True)), oracle(EXPERTS))


def test_a_pipeline_and_the_distributed_optimizer():
    case = EXPERTS.but(lengths=(13, 9, 10, 6), named_weights=True, config=SHARED)
    ddp = {"use_distributed_optimizer": True}
    assert_matches_one_rank(case, Parallel(2, pp=2, dp=2, sequence=True, ddp=ddp))
