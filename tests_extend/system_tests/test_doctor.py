"""`mindspeed-tp doctor`, and the runner of the CI matrix."""

import json
import re
import sys
from contextlib import closing
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

from mindspeed_tp import environment
from mindspeed_tp.backends import current_backend
from mindspeed_tp.backends.kernels import packed_attention
from mindspeed_tp.cli import main
from mindspeed_tp.cli.doctor import attention, checks, kernels
from mindspeed_tp.collectives.strategies import Padded
from mindspeed_tp.layout.load_balancing import cost_on
from mindspeed_tp.local_ranks import pool
from mindspeed_tp.ops.attention import fused
from mindspeed_tp_patches.engine.versions import TESTED_VERSIONS
from tests_extend.harness.cases import Case, Parallel
from tests_extend.harness.programs import CLI, ROOT, TORCHRUN, run
from tests_extend.harness.ranks import run_on
from tests_extend.harness.training import assert_same_training, gathered, oracle, train_on_rank

pytestmark = pytest.mark.long


def test_under_torchrun(monkeypatch):
    output = run(*TORCHRUN, "--nproc-per-node=2", "-m", "mindspeed_tp", "doctor")
    for expected in ("patches", "(in use)", "9 heads in 3 groups at TP 2", "All checks passed"):
        assert output.count(expected) == 1
    # A job takes the setting as it is printed.
    monkeypatch.setenv(*re.search(r"(MINDSPEED_TP_SHARE)=(\S+)", output).groups())
    assert cost_on("cuda", environment.load_balancing()) is not None
    monkeypatch.setenv(*re.search(r"(MINDSPEED_TP_WEIGHTS)=([\d.,]+)", output).groups())
    assert len(environment.speeds_on(2)) in (0, 2)


def test_on_its_own_ranks(capsys):
    assert main(["doctor", "--ranks=3"]) == 0
    assert "12 heads in 4 groups at TP 3" in capsys.readouterr().out


def test_a_missing_device_is_a_fault():
    absent = "cuda" if "torch_npu._C" in sys.modules else "npu"
    output = run(*CLI, "doctor", "--ranks=2", code=1, MINDSPEED_TP_DEVICE=absent)
    assert f"MINDSPEED_TP_DEVICE={absent}, but" in output


def checks_with_faults_on_one_rank():
    (swiglu, shapes), gather = kernels.CASES["swiglu"], Padded.gather

    def faulty(x):
        return swiglu(x * (1 if x.dtype == torch.float64 else 1.1))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kernels, "CASES", {"swiglu": (faulty if dist.get_rank() else swiglu, shapes)})
        patch.setattr(attention, "CASES", {})
        if dist.get_rank() == 1:
            patch.setattr(Padded, "gather", lambda self, x, *args: gather(self, x + 1, *args))
        findings = checks.strategies() + checks.fused_kernels()
    return [finding.subject for finding in findings if finding.status == "FAIL"]


def test_every_rank_learns_of_one_ranks_fault():
    assert run_on(2, checks_with_faults_on_one_rank) == [["padded", "swiglu"]] * 2


@pytest.mark.parametrize("fault", ["no dropout", "causal from the start"])
def test_a_faulty_attention_kernel_is_found(fault, monkeypatch):
    right = fused.grouped_attention

    def faulty(query, key, value, allowed, causal, dropout, scale):
        if fault == "no dropout":
            return right(query, key, value, allowed, causal, 0, scale)
        first = slice(query.size(2))
        return right(query, key[:, :, first], value[:, :, first], allowed, causal, dropout, scale)

    name = "packed-attention, late drop"
    monkeypatch.setattr(packed_attention, "fits", lambda *_: False)
    assert kernels.finding(name, kernels.errors_of(name)).status == "ok"
    monkeypatch.setattr(fused, "grouped_attention", faulty)
    assert kernels.finding(name, kernels.errors_of(name)).status == "FAIL"


class GlooOnAGpu(TorchDispatchMode):
    """Rejects what gloo cannot do with CUDA tensors."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        assert not (function.namespace == "c10d" and "coalesced" in function._opname), function
        return function(*args, **kwargs or {})


def as_if_on_one_gpu(function, *args):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pool, "current_backend", lambda: replace(current_backend(), device="cuda"))
        patch.setattr(torch.cuda, "device_count", lambda: 1)
        assert pool.take_device(dist.get_rank(), 2) == "gloo"
    with GlooOnAGpu():
        return function(*args)


def test_ranks_that_share_a_gpu_coalesce_nothing():
    case = Case(lengths=(13, 13), named_weights=True)
    ddp = dict.fromkeys(["use_distributed_optimizer", "overlap_grad_reduce"], True)
    with closing(pool.RankPool(2)) as ranks:  # They keep the changes, so they are not reused.
        (finding,), _ = ranks.run(as_if_on_one_gpu, checks.small_model)
        assert finding.status == "ok"
        for parallel in (Parallel(dp=2, ddp=ddp), Parallel(pp=2)):
            runs = ranks.run(as_if_on_one_gpu, train_on_rank, case, parallel)
            assert_same_training(gathered(runs), oracle(case))


def test_the_matrix_has_every_device_at_every_tested_version():
    listed = run(sys.executable, ROOT / "ci/run_cell", "--list", "cpu", "cuda", "npu")
    cells = [entry["cell"].split("-") for entry in json.loads(listed)]
    assert len(cells) == 9
    assert {megatron for *_, megatron in cells} <= set(TESTED_VERSIONS)
