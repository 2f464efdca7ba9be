"""The values of the code around Ascend's and CUDA's kernels. `doctor` checks the kernels."""

from copy import deepcopy

import pytest
import torch

from mindspeed_tp.backends import current_backend
from mindspeed_tp.backends.kernels.optimizer import FusedAdamW
from tests_extend.harness.cases import FULL_RECOMPUTE, MLA, MOE, Case, Parallel
from tests_extend.harness.fused_paths import FusedPaths
from tests_extend.harness.training import assert_same_training, oracle, train

pytestmark = [
    pytest.mark.parity,
    pytest.mark.skipif(not current_backend().is_host, reason="the device has its own kernels"),
]
SP, CP = Parallel(2, sequence=True), Parallel(2, cp=2, sequence=True)
ONE_STEP = Case(steps=1, lengths=(20,))
WINDOW, TWO_SIDED = {"window_size": (3, 0)}, {"window_size": (2, 1)}
EXPERTS = ONE_STEP.but(config=MOE | {"moe_grouped_gemm": True})


def check(job, case, parallel=SP, is_taken=True, expected=None):
    run = train(case.but(program=FusedPaths(job, is_taken)), parallel)
    assert_same_training(run, oracle(expected or case))


@pytest.mark.parametrize(
    ("documents", "config", "parallel"),
    [
        ("packed", {}, SP),
        ("padded", TWO_SIDED, SP),
        ("padded", MLA, CP),
        ("padded", WINDOW, CP),
    ],
    ids=["packed", "padded, a two-sided window", "MLA, context parallel", "a window too"],
)
def test_packed_documents(documents, config, parallel):
    case = ONE_STEP.but(batch=1, lengths=(27,), config=config)
    apart = case.but(documents="apart")
    check("packed-attention", case.but(documents=documents), parallel, expected=apart)


@pytest.mark.parametrize(
    ("changes", "parallel"),
    [
        ({"config": WINDOW}, SP),
        ({"config": WINDOW}, CP),
        ({}, CP),
        ({"mask": "documents", "config": FULL_RECOMPUTE}, SP),
        ({"mask": "documents"}, CP),
    ],
    ids=["a window", "a window, CP", "CP", "the loader's documents", "the loader's documents, CP"],
)
def test_samples_go_to_the_packed_kernel(changes, parallel):
    check("packed-attention", ONE_STEP.but(**changes), parallel)


@pytest.mark.parametrize(
    ("config", "parallel"),
    [(TWO_SIDED, CP), (WINDOW | {"softmax_type": "learnable"}, SP)],
    ids=["a two-sided window, CP", "sinks"],
)
def test_what_the_packed_kernel_cannot_take(config, parallel):
    check("packed-attention", ONE_STEP.but(config=config), parallel, is_taken=False)


@pytest.mark.parametrize(
    "changes",
    [
        {"model": {"rotary_percent": 0.5}},
        {"config": {"rotary_interleaved": True}},
        {"config": MLA | {"rope_type": "rope"}},
    ],
    ids=["a part", "interleaved", "MLA"],
)
def test_rope(changes):
    check("rope", ONE_STEP.but(**changes))


@pytest.mark.parametrize("job", ["adamw", "gradient-norm"])
def test_the_optimizer(job):
    parallel = Parallel(2, dp=2, ddp={"use_distributed_optimizer": job == "adamw"})
    check(job, Case(lengths=(13, 13), optimizer={"weight_decay": 0.3}), parallel)


@pytest.mark.parametrize("fusion", [False, True], ids=["by autograd", "into main_grad"])
@pytest.mark.parametrize("experts", [{}, {"ep": 2, "expert_tp": 1}], ids=["split", "whole"])
def test_experts_together(experts, fusion):
    case = EXPERTS.but(named_weights=True)
    fused = case.but(config={"gradient_accumulation_fusion": fusion})
    apart = case.but(config={"moe_grouped_gemm": False})
    check("experts", fused, Parallel(2, sequence=True, **experts), expected=apart)


@pytest.mark.parametrize("fused_first", [False, True])
def test_fused_and_plain_adamw_load_each_others_state(fused_first):
    def steps(weight, fused, state=None):
        optimizer = torch.optim.AdamW([weight], lr=0.1, weight_decay=0.3)
        if fused:
            FusedAdamW.take_over(optimizer)
        if state:
            optimizer.load_state_dict(deepcopy(state))
        for _ in range(2):
            weight.grad = weight.detach().sin()
            optimizer.step()
        return optimizer.state_dict()

    mixed, plain = (torch.arange(7.0).requires_grad_() for _ in range(2))
    found = steps(mixed, not fused_first, steps(mixed, fused_first))
    expected = steps(plain, False, steps(plain, False))
    assert found["param_groups"] == expected["param_groups"]
    torch.testing.assert_close((mixed, found["state"]), (plain, expected["state"]))
