"""What a user runs: a script under torchrun, the demo, and the installed package."""

import re
import shutil
import sys
import zipfile

import pytest

from mindspeed_tp.backends import current_backend
from mindspeed_tp.cli import main
from mindspeed_tp.cli.demo import command
from tests_extend.harness.programs import CLI, ROOT, TORCHRUN, run

pytestmark = pytest.mark.long


@pytest.mark.parity
@pytest.mark.skipif(current_backend().device != "cpu", reason="tests the fall-back to the CPU")
def test_a_cuda_script_runs_unchanged():
    script, losses = ROOT / "examples/train_text.py", {}
    for ranks in (1, 2):
        output = run(
            *TORCHRUN, f"--nproc-per-node={ranks}", script, script, 6, MINDSPEED_TP_DEVICE=None
        )
        assert output.count("no GPU or NPU found") == 1
        losses[ranks] = [
            float(loss) for loss in re.findall(r"^step .+ loss (.+)", output, re.MULTILINE)
        ]
    assert losses[2] == pytest.approx(losses[1], rel=2e-5)
    assert losses[2][5] < losses[2][0] - 0.5


def test_demo_from_a_wheel(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info"))
    run(
        sys.executable,
        "-m",
        "pip",
        "wheel",
        "--no-deps",
        "--no-build-isolation",
        source,
        cwd=tmp_path,
    )
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(site)
    packages = {path.name for path in site.iterdir() if path.suffix not in (".dist-info", ".data")}
    assert list(site.glob("*.data/purelib/mindspeed_tp_autoload.pth"))
    assert packages == {"mindspeed_tp", "mindspeed_tp_patches"}

    output = run(*CLI, "demo", "--steps=5", cwd=site)
    for expected in ("0-4 (5)", "1 from rank 1", "must be a multiple of", "OK: all 5 steps"):
        assert expected in output


@pytest.mark.parametrize("loss", [2.001, float("nan")])
def test_demo_fails_on_a_gap(loss, capsys):
    assert command.report([3.0, loss], [3.0, 2.0], "TP 2") == 1
    assert "at step 2" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--tp=10 --heads=1 --groups=1 --head-size=8", "at most 8"),
        ("--groups=2", "divisor of 9"),
        ("--head-size=7", "even"),
    ],
)
def test_demo_explains_bad_shapes(flag, message, capsys):
    assert main(["demo", *flag.split()]) == 2
    assert message in capsys.readouterr().err
