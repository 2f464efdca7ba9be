"""Times the way from a killed rank to the next step under `run --elastic`, beside a cold start."""

from __future__ import annotations

import os
import re
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks import timing

ROOT = Path(__file__).parents[1]
RANKS = 4


def _start(folder: str, ranks: int, *options: str) -> subprocess.Popen:
    flags = f"--save {folder} --load {folder} --save-interval 2 --train-iters 1000"
    command = [sys.executable, "-m", "mindspeed_tp", "run", *options]
    command += ["bash", str(ROOT / "examples/pretrain_text.sh"), *flags.split()]
    variables = os.environ | {"TP": str(ranks)}
    return subprocess.Popen(
        command, env=variables, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )


def _read_until(job: subprocess.Popen, pattern: str) -> float:
    """Returns the time at which the job prints a line with `pattern`."""
    lines = []
    for line in job.stdout or ():
        if re.search(pattern, line):
            return time.perf_counter()
        lines.append(line)
    raise ChildProcessError("".join(lines))


def _stop(job: subprocess.Popen) -> None:
    job.terminate()
    job.communicate()


def _one_round() -> tuple[float, float]:
    """Returns the seconds from the kill to the next step, and those of a cold start on 3 ranks."""
    with tempfile.TemporaryDirectory() as folder:
        check = shlex.join(["sh", "-c", 'test ! -e "$0/broken $1"', folder])
        job = _start(folder, RANKS, "--elastic", "--check-device", check)
        try:
            _read_until(job, r"iteration +3/")
            Path(folder, f"broken {RANKS - 1}").touch()
            psutil.Process(job.pid).children()[-1].send_signal(signal.SIGKILL)
            killed = time.perf_counter()
            _read_until(job, f"going on with {RANKS - 1} of")
            recovery = _read_until(job, "lm loss") - killed
        finally:
            _stop(job)
        begun, job = time.perf_counter(), _start(folder, RANKS - 1)
        try:
            return recovery, _read_until(job, "lm loss") - begun
        finally:
            _stop(job)


def measure(rounds: int) -> dict[str, dict[str, float]]:
    recoveries, starts = map(list, zip(*(_one_round() for _ in range(rounds)), strict=True))
    return {
        "from the kill to the next step, s": timing.summary(recoveries),
        "a cold start from the checkpoint, s": timing.summary(starts),
        "their ratio": timing.ratio(recoveries, starts),
    }
