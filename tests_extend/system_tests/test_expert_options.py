"""The options of a mixture of experts that real recipes set."""

import logging
from dataclasses import fields
from unittest.mock import patch

import pytest
import torch
from megatron.core.tensor_parallel import scatter_to_sequence_parallel_region
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe.fused_a2a import HAVE_DEEP_EP
from megatron.core.transformer.moe.router_replay import RouterReplay, RouterReplayAction

from mindspeed_tp.backends.libraries import has_te
from mindspeed_tp.environment import warn_without_repeating
from tests_extend.harness.cases import EVEN, FULL_RECOMPUTE, MOE, Case, Parallel
from tests_extend.harness.ranks import run_on
from tests_extend.harness.training import (
    assert_matches_one_rank,
    assert_same_training,
    gathered,
    gradient_error,
    oracle,
    train,
    train_on_rank,
)

pytestmark = [pytest.mark.parity, pytest.mark.by_version]
FIELDS = {each.name for each in fields(TransformerConfig)}

BASE = Case(config=MOE, steps=2, named_weights=True)
THREE = Parallel(3, sequence=True)
#: Each has a case's changes, and the ranks.
LAYOUTS = {
    "uneven widths and tokens": ({}, THREE),
    "uneven counts": ({}, Parallel(3, sequence=True, ep=3, expert_tp=1)),
    "a rank with no token": ({"lengths": (2,), "batch": 5}, THREE),
    "padded once": (
        {},
        Parallel(3, sequence=True, environment={"MINDSPEED_TP_COLLECTIVES": "padded"}),
    ),
}
CAPACITY = {"moe_expert_capacity_factor": 0.7}
BIASED = {"moe_router_score_function": "sigmoid", "moe_router_enable_expert_bias": True}
ON_EACH_RANKS_ROWS = {
    "capacity": CAPACITY,
    "capacity by position": CAPACITY | {"moe_token_drop_policy": "position"},
    "padded to capacity": CAPACITY | BIASED | {"moe_pad_expert_input_to_capacity": True},
    "sinkhorn": {"moe_router_load_balancing_type": "sinkhorn", "moe_aux_loss_coeff": 0},
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("option", ON_EACH_RANKS_ROWS)
def test_options_that_look_at_a_ranks_tokens(option, layout):
    changes, parallel = LAYOUTS[layout]
    case = BASE.but(config=ON_EACH_RANKS_ROWS[option], routed_on=3, **changes)
    run = assert_matches_one_rank(case, parallel)
    assert gradient_error(run, oracle(case.but(routed_on=None))) > 0.01


@pytest.mark.parametrize("option", ON_EACH_RANKS_ROWS)
def test_where_sizes_divide_that_oracle_is_stocks_own_result(option):
    case = EVEN.but(
        config=MOE | {"moe_ffn_hidden_size": 20} | ON_EACH_RANKS_ROWS[option],
        steps=2,
        named_weights=True,
    )
    stocks = train(case, Parallel(2, sequence=True, ep=2, expert_tp=1, stock=True))
    assert_same_training(stocks, oracle(case.but(routed_on=2)))


def test_padding_to_capacity_holds_on_equal_tokens():
    case = BASE.but(config=ON_EACH_RANKS_ROWS["padded to capacity"], lengths=(12,), routed_on=3)
    run, lines = with_log(case, THREE)
    assert_same_training(run, oracle(case))
    assert not lines
    (line,) = with_log(case.but(lengths=(13,)), THREE)[1]
    assert "despite moe_pad_expert_input_to_capacity, since the ranks have (5, 5, 3)" in line


LATENT, SHARED = {"moe_latent_size": 12}, {"moe_shared_expert_intermediate_size": 23}
if "moe_use_norm_before_up_proj" in FIELDS:
    LATENT["moe_use_norm_before_up_proj"] = True


@pytest.mark.te
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("grouped", [False, True])
def test_latent_experts(layout, grouped):
    """Stock has them only with TE. Without it, the oracle is this plugin on one rank."""
    changes, parallel = LAYOUTS[layout]
    # Only whole experts can have biases, and only without shared ones. Stock's sequential ones add
    # them in place to a view, which fails with TE 2.18.
    more = {"add_bias_linear": True} if parallel.ep > 1 and grouped else SHARED
    config = LATENT | more | {"moe_grouped_gemm": grouped}
    case = BASE.but(config=config, te_spec=True, **changes)
    run = train(case, parallel)
    assert_same_training(run, oracle(case) if has_te() else train(case, Parallel()))
    assert run.final["decoder.layers.0.mlp.fc1_latent_proj.weight"].shape == (12, 37)


class Replayed:
    """Routes all tokens as it is told to, and checks that the same would be recorded."""

    def in_this_process(self):
        return patch.object(RouterReplay, "global_router_replay_instances", [])

    def apply_to(self, model):
        model.register_forward_pre_hook(self.before, with_kwargs=True)
        model.register_forward_hook(self.after)

    def before(self, model, args, inputs):
        ids = inputs["input_ids"].T
        if model.config.sequence_parallel:  # As verl cuts them.
            ids = scatter_to_sequence_parallel_region(ids)
        if torch.is_grad_enabled():
            RouterReplay.set_global_router_replay_action(RouterReplayAction.RECORD)
            with torch.no_grad():
                model(*args, **inputs)
            assert [each.shape for each in RouterReplay.get_recorded_data()] == [
                (ids.numel(), 2)
            ] * 2
            pairs = torch.stack([ids, ids + 1], -1).flatten(0, 1)
            routes = [(pairs + layer) % model.config.num_moe_experts for layer in range(2)]
            RouterReplay.clear_global_indices()
            RouterReplay.set_replay_data(routes)
            RouterReplay.set_global_router_replay_action(RouterReplayAction.REPLAY_FORWARD)

    def after(self, *_):
        RouterReplay.set_global_router_replay_action(RouterReplayAction.REPLAY_BACKWARD)

    def __repr__(self):
        return "Replayed"


@pytest.mark.parametrize("layout", LAYOUTS)
def test_routing_replay(layout):
    changes, parallel = LAYOUTS[layout]
    config = FULL_RECOMPUTE | {"moe_enable_routing_replay": True}
    case = BASE.but(config=config, program=Replayed(), **changes)
    run = assert_matches_one_rank(case, parallel)
    assert gradient_error(run, oracle(case.but(program=None))) > 0.01


def _logging(case, parallel):
    warn_without_repeating.cache_clear()
    with patch.object(logging.getLogger("mindspeed_tp"), "warning") as warning:
        run = train_on_rank(case, parallel)
    return run, [each.args[0] for each in warning.call_args_list if "stands in" not in each.args[0]]


def with_log(case, parallel):
    runs, lines = zip(*run_on(parallel.world_size, _logging, case, parallel), strict=True)
    assert not any(lines[1:])
    return gathered(runs), lines[0]


FLEX = {"moe_token_dispatcher_type": "flex"}
REPLACED = {
    "uneven counts": (FLEX, LAYOUTS["uneven counts"][1], "which have (2, 1, 1)"),
    "three ranks": (FLEX, THREE, "no group of 3 ranks" if HAVE_DEEP_EP else "not installed"),
    "another backend": (
        FLEX | {"moe_flex_dispatcher_backend": "hybridep"},
        THREE,
        "'hybridep') does not run with uneven shards (expert width 19 on 3 ranks)",
    ),
}


@pytest.mark.te
@pytest.mark.parametrize("name", REPLACED)
def test_the_flex_dispatcher_is_replaced_where_it_cannot_run(name):
    config, parallel, reason = REPLACED[name]
    run, (line,) = with_log(BASE.but(config=config), parallel)
    assert_same_training(run, oracle(BASE))
    assert "alltoall" in line and reason in line
