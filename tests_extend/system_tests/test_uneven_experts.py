"""Experts that do not divide the expert-parallel size, against one rank."""

import pytest
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.transformer.moe import upcycling_utils

from mindspeed_tp import UnsupportedError, sharding
from mindspeed_tp.backends.libraries import has_te
from mindspeed_tp_patches.engine import versions
from tests_extend.commons import use_parallel
from tests_extend.harness.cases import EVEN, MOE, Case, Parallel
from tests_extend.harness.models import make_config, make_model
from tests_extend.harness.ranks import run_on
from tests_extend.harness.training import (
    assert_matches_one_rank,
    assert_same_training,
    oracle,
    reruns_of,
    train,
)
from tests_extend.system_tests.test_checkpoints import SHARDED, stop_and_resume
from tests_extend.system_tests.test_experts import FEATURES

pytestmark = [pytest.mark.parity, pytest.mark.te]
EIGHT = Case(layers=1, steps=2, named_weights=True, te_spec=has_te(), config=MOE).but(
    config={"num_moe_experts": 8}
)
THREE = Parallel(3, sequence=True, ep=3, expert_tp=1)


@pytest.mark.parametrize(
    "parallel",
    [
        THREE,
        Parallel(6, sequence=True, ep=3, expert_tp=2),
        Parallel(2, dp=3, sequence=True, ep=3, expert_tp=1, ddp=SHARDED),
    ],
    ids=["3 ranks", "6, split experts", "6, replicas of experts"],
)
def test_8_experts_at_ep_3(parallel):
    assert_matches_one_rank(EIGHT.but(lengths=(13, 10, 2)), parallel)


def test_the_experts_alone_do_not_divide():
    case = EVEN.but(lengths=(12,) * 3, named_weights=True, config=MOE)
    assert assert_matches_one_rank(case, Parallel(dp=3, ep=3)).unaligned


@pytest.mark.parametrize(
    "feature",
    ["overlapped shared expert", "all auxiliary losses", "expert bias and groups", "recomputed"],
)
def test_features(feature):
    assert_matches_one_rank(
        EIGHT.but(padding_mask="bias" not in feature, config=FEATURES[feature]), THREE
    )


def test_grouped_experts_and_a_rank_that_gets_no_token():
    case = EIGHT.but(batch=1, lengths=(1, 3))
    grouped = case.but(te_spec=True, config={"moe_grouped_gemm": True})
    assert_same_training(train(grouped, THREE), oracle(case), reruns=reruns_of(case))


TWO = Parallel(2, sequence=True, ep=2, expert_tp=1)


@pytest.mark.long
@pytest.mark.parametrize(
    ("changes", "first", "second", "metadata"),
    [
        ({"config": {"add_bias_linear": True}}, THREE, Parallel(dp=2, ep=2, stock=True), None),
        ({"te_spec": True}, TWO, Parallel(6, sequence=True, ep=3, expert_tp=2), None),
        ({}, THREE, TWO, {"singleton_local_shards": True}),
    ],
    ids=["to stock", "grouped, from EP 2", "a key for each expert"],
)
def test_resuming_at_other_sizes(changes, first, second, metadata, tmp_path):
    stop_and_resume(
        EIGHT.but(lengths=(13, 13), steps=4, **changes), first, second, tmp_path, metadata
    )


@pytest.mark.long
@pytest.mark.skipif(has_te(), reason="the cell without TE runs it")
def test_a_job_that_loses_one_of_8_devices(tmp_path):
    case = EIGHT.but(heads=8, groups=8, ffn=48, vocabulary=96, lengths=(16,), steps=4)
    first, second = (Parallel(n, sequence=True, ep=n, expert_tp=1, ddp=SHARDED) for n in (8, 7))
    stop_and_resume(
        case, first, second, tmp_path, {"distrib_optim_sharding_type": "fully_reshardable"}
    )


def on_two_ranks(case):
    use_parallel(1, expert_model_parallel_size=2)
    case = case.but(config={"num_moe_experts": 3, "moe_grouped_gemm": case.te_spec})
    return make_model(case, make_config(case, expert_model_parallel_size=2))


def first_weights(case):
    return {
        name: each.detach().cpu().numpy() for name, each in on_two_ranks(case).named_parameters()
    }


@pytest.mark.parametrize("grouped", [False, True])
def test_replicas_draw_the_same_weights_on_the_host(grouped):
    shared = {"moe_shared_expert_intermediate_size": 23}
    first, second = run_on(2, first_weights, EIGHT.but(layers=2, te_spec=grouped, config=shared))
    for name, weight in second.items():
        assert (weight == first[name]).all() == (".experts." not in name), name


def use_megatrons_tools():
    model = on_two_ranks(EIGHT.but(te_spec=True))
    with pytest.raises(UnsupportedError, match="Upcycle at a size that divides"):
        upcycling_utils.upcycle_state_dict([model], [model])
    experts = model.decoder.layers[0].mlp.experts
    if versions.NAMES_EXPERTS_IN_METRICS.hold():
        from megatron.core.parameter_names import CanonicalParameterNameMap

        names = CanonicalParameterNameMap(
            model, expert_parallel_rank=dist.get_rank(), expert_parallel_size=2
        )
        assert names[experts.linear_fc1.weight0].endswith(f"weight{2 * dist.get_rank()}")
    experts.adapter = sharding.linear_like(experts.linear_fc1, input_size=4, shared=True)
    replicas = parallel_state.get_data_parallel_group(with_context_parallel=True)
    described = model.sharded_state_dict(metadata={"dp_cp_group": replicas})
    entry = described["decoder.layers.0.mlp.experts.adapter.weight"]
    return {(each.global_shape, each.global_offset) for each in entry.build()}


@pytest.mark.by_version
def test_upcycling_names_and_an_adapter_that_the_experts_share():
    first, second = run_on(2, use_megatrons_tools)
    assert first == second and {shape for shape, _ in first} == {(1, 38, 4)}
