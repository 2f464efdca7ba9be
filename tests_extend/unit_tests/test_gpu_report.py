"""The report on one GPU says what became of each step, and ends a step that overruns."""

import os
import runpy
import sys
import time

import pytest

from tests_extend.harness.programs import ROOT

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
