"""Options that overlap communication with TE's GEMMs, or with another microbatch."""

import sys
from dataclasses import replace

import pytest

from mindspeed_tp.backends import current_backend
from mindspeed_tp.local_ranks.pool import RankFailure
from tests_extend.harness.cases import BF16, LLAMA, MLA, MOE, Case, Parallel
from tests_extend.harness.ranks import run_on
from tests_extend.harness.training import assert_same_training, gradient_error, oracle, train
from tests_extend.system_tests.te import MARKS
from tests_extend.system_tests.test_expert_options import FIELDS

pytestmark = MARKS
TE = Case(te_spec=True, named_weights=True, steps=2)


def overlapping(case, ranks):
    return train(case, Parallel(ranks, sequence=True, config={"tp_comm_overlap": True}))


def overlapped():
    return sys.modules["transformer_engine_torch"].CommOverlap.overlapped


@pytest.mark.skipif(not current_backend().is_host, reason="Userbuffers reduce only half precision.")
@pytest.mark.parametrize(
    ("config", "ranks"),
    [({}, 2), (LLAMA, 4), ({"mtp_num_layers": 1}, 2)],
    ids=["biases", "gated", "MTP"],
)
def test_tp_comm_overlap(config, ranks):
    case, before = TE.but(config=config, lengths=(12,)), run_on(ranks, overlapped)
    run = overlapping(case, ranks)
    assert_same_training(run, oracle(case))
    assert "UnalignedTELayerNormColumnParallelLinear" in run.classes
    assert run_on(ranks, overlapped) > before


def test_tp_comm_overlap_in_bf16():
    exact = TE.but(config=LLAMA, hidden=256, head_size=64, ffn=1001, lengths=(128,), steps=1)
    stocks = gradient_error(oracle(exact.but(config=BF16)), oracle(exact))
    assert gradient_error(overlapping(exact.but(config=BF16), 2), oracle(exact)) <= 2 * stocks


# Megatron has the combined schedule only in half precision, where it rounds as the plain one does.
EXPERTS = TE.but(
    config=MOE | BF16 | {"moe_grouped_gemm": True, "moe_shared_expert_intermediate_size": 23},
    lengths=(13, 7, 12),
    optimizer={"clip_grad": 1e9},
)
COMBINED = {"overlap_moe_expert_parallel_comm": True}
DELAYED = COMBINED | {"delay_wgrad_compute": True}
WHOLE_EXPERTS = Parallel(2, sequence=True, ep=2, expert_tp=1)
FORCED = {"MINDSPEED_TP_FORCE": "1"}
SCHEDULES = {
    "combined": (COMBINED, {}, WHOLE_EXPERTS),
    "delayed": (DELAYED, {}, WHOLE_EXPERTS),
    "our own layers": (DELAYED, {"config": MLA}, replace(WHOLE_EXPERTS, environment=FORCED)),
    "uneven counts": (DELAYED, {"config": MLA}, Parallel(3, sequence=True, ep=3, expert_tp=1)),
    "split experts": (DELAYED, {"lengths": (13, 13) * 2}, Parallel(2, dp=2, sequence=True, ep=2)),
    "a pipeline": (
        DELAYED,
        {
            "layers": 4,
            "lengths": (13, 13),
            "config": {"moe_layer_freq": [0, 1, 1, 1], "mtp_num_layers": 1},
        },
        Parallel(2, pp=2, chunks=2, sequence=True, ep=2, expert_tp=1),
    ),
}
if (OVERLAP := "overlap_dispatch_backward_with_experts_wgrad") in FIELDS:
    SCHEDULES["the experts' gradients beside the dispatch"] = ({OVERLAP: True}, {}, WHOLE_EXPERTS)


@pytest.mark.parametrize("name", SCHEDULES)
def test_another_schedule_changes_no_result(name):
    config, changes, parallel = SCHEDULES[name]
    case = EXPERTS.but(**changes)
    is_delayed = config != COMBINED
    run = train(case.but(config=config), replace(parallel, ddp={"delay_wgrad_compute": is_delayed}))
    assert_same_training(run, train(case, parallel))


def test_the_combined_schedule_needs_a_token_on_each_rank():
    with pytest.raises(RankFailure, match=r"combined 1F1B schedule .* on fewer tokens than ranks"):
        train(EXPERTS.but(config=COMBINED, lengths=(1,)), WHOLE_EXPERTS)
