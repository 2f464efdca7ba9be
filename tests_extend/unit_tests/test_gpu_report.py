"""The report on one GPU runs from its kit on a bare machine, here rehearsed on the CPU."""

import os
import re
import runpy
import shutil
import sys
import sysconfig
import time
import venv
from importlib import metadata
from pathlib import Path

import psutil
import pytest
from packaging.requirements import Requirement

from tests_extend.harness.programs import ROOT, run

pytestmark = pytest.mark.long


@pytest.mark.parametrize(
    ("code", "seconds", "outcome"),
    [
        ("pass", 60, "passed"),
        ("raise SystemExit(3)", 60, "failed with code 3"),
        ("import time; time.sleep(600)", 1, "ran out of time"),
    ],
)
def test_a_step(code, seconds, outcome, tmp_path):
    run_step, log = runpy.run_path(ROOT / "ci/gpu_report")["run_step"], tmp_path / "log"
    command = [sys.executable, "-c", code]
    assert run_step(command, os.environ, log, time.monotonic() + seconds) == outcome


def test_a_step_leaves_no_rank_behind(tmp_path):
    run_step, log = runpy.run_path(ROOT / "ci/gpu_report")["run_step"], tmp_path / "log"
    code = "import os, subprocess as s; print(s.Popen(['sleep', '600'], preexec_fn=os.setpgrp).pid)"
    run_step([sys.executable, "-c", code], os.environ, log, time.monotonic() + 60)
    left = [each for each in psutil.process_iter() if each.pid == int(log.read_text())]
    _, alive = psutil.wait_procs(left, timeout=5)
    assert all(each.status() == psutil.STATUS_ZOMBIE for each in alive)


def bare_python(folder, *packages):
    """An interpreter that has only these packages of ours, and those that they require."""
    venv.create(folder, symlinks=True)
    site = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    for tuning in Path(sysconfig.get_path("purelib")).glob("rare_gc.pth"):  # from ci/run_cell
        shutil.copy(tuning, site)
    wanted, seen = list(packages), set()
    while wanted:
        if (package := metadata.distribution(wanted.pop())).name in seen:
            continue
        seen.add(package.name)
        for top in {each.parts[0] for each in package.files} - {"..", "__pycache__"}:
            if not (site / top).exists():
                (site / top).symlink_to(package.locate_file(top))
        required = map(Requirement, package.requires or ())
        wanted += [e.name for e in required if not e.marker or e.marker.evaluate({"extra": ""})]
    return folder / "bin/python"


def rehearse(python, tmp_path, with_wheel):
    """Returns the first word of each step's outcome, and the report."""
    version = "{}.{}".format(*sys.version_info)
    settings = (
        f"PYTHON={sys.executable}",
        f"KIT_PYTHON={version}",
        f"KIT_MACHINE={os.uname().machine}",
    )
    kit = tmp_path / "gpu-kit.tar.gz"
    run("make", "gpu-kit", *settings, f"KIT={kit}", cwd=ROOT)
    assert kit.stat().st_size < 2**25
    shutil.unpack_archive(kit, tmp_path / "gpu-kit")
    if not with_wheel:
        shutil.rmtree(tmp_path / "gpu-kit/build/wheels")
    variables = {"MINDSPEED_TP_DEVICE": "cpu", "PYTHONPATH": None, "OUTCOMES_FILE": None}
    run(python, "gpu-kit/ci/gpu_report", "--out", "a report", cwd=tmp_path, **variables)
    report = (tmp_path / "a report/report.md").read_text()
    return re.findall(r"^## .*: (\w+)", report, re.MULTILINE), report


def test_with_torch_alone(tmp_path):
    outcomes, report = rehearse(bare_python(tmp_path / "venv", "torch"), tmp_path, False)
    assert outcomes == ["passed"] * 3 + ["skipped"] * 4
    assert "doctor --ranks 2: skipped, for lack of megatron" in report
    assert re.search(r"ok +packed-attention, size 256", report)
    assert "| Our packed path | 50 |" in report


def test_with_megatrons_wheel(tmp_path):
    packages = "torch numpy pytest hypothesis wrapt psutil pyyaml tqdm packaging matplotlib"
    outcomes, report = rehearse(bare_python(tmp_path / "venv", *packages.split()), tmp_path, True)
    assert outcomes == ["passed"] * 6 + ["skipped"]
    assert "skipped, for lack of transformer_engine" in report
    assert "All checks passed" in report and "32 heads in 8 groups, stock" in report
