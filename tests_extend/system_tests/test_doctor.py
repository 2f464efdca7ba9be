"""`mindspeed-tp doctor`, and the runner of the CI matrix."""

import json
import sys

import pytest
import torch
import torch.distributed as dist

from mindspeed_tp.cli import main
from mindspeed_tp.cli.doctor import checks, kernels
from mindspeed_tp.collectives.strategies import Padded
from mindspeed_tp_patches.engine.versions import TESTED_VERSIONS
from tests_extend.harness.programs import CLI, ROOT, TORCHRUN, run
from tests_extend.harness.ranks import run_on

pytestmark = pytest.mark.long


def test_under_torchrun():
    output = run(*TORCHRUN, "--nproc-per-node=2", "-m", "mindspeed_tp", "doctor")
    for expected in ("patches", "(in use)", "9 heads in 3 groups at TP 2", "All checks passed"):
        assert output.count(expected) == 1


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
        if dist.get_rank() == 1:
            patch.setattr(Padded, "gather", lambda self, x, *args: gather(self, x + 1, *args))
        findings = checks.strategies() + checks.fused_kernels()
    return [finding.subject for finding in findings if finding.status == "FAIL"]


def test_every_rank_learns_of_one_ranks_fault():
    assert run_on(2, checks_with_faults_on_one_rank) == [["padded", "swiglu"]] * 2


def test_the_matrix_has_every_device_at_every_tested_version():
    listed = run(sys.executable, ROOT / "ci/run_cell", "--list", "cpu", "cuda", "npu")
    cells = [entry["cell"].split("-") for entry in json.loads(listed)]
    assert len(cells) == 9
    assert {megatron for *_, megatron in cells} <= set(TESTED_VERSIONS)
