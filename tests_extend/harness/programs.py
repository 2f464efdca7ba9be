"""Runs programs as a user would."""

import math
import os
import re
import subprocess
import sys
import tempfile
import textwrap
import uuid
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from mindspeed_tp.backends import current_backend

MARK = "STARTED_BY_TEST"
ROOT = Path(__file__).parents[2]
TORCHRUN = (sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1")
CLI = (sys.executable, "-m", "mindspeed_tp")


def run(*command, code=0, timeout=600, cwd=None, **variables):
    """Returns all that it printed. A variable given as None is unset."""
    if current_backend().device == "cuda" and torch.cuda.device_count() < _gpus_for(command):
        variables.setdefault("MINDSPEED_TP_DEVICE", "cpu")
    environment = {k: v for k, v in (os.environ | variables).items() if v is not None}
    environment[MARK] = mark = uuid.uuid4().hex
    # A file, since the children of a killed rank would hold a pipe open.
    with tempfile.TemporaryFile("w+") as file:
        try:
            result = subprocess.run(
                list(map(str, command)),
                env=environment,
                cwd=cwd,
                stdout=file,
                stderr=subprocess.STDOUT,
                timeout=timeout,
                check=False,
            )
        finally:
            _kill_descendants(mark)
        file.seek(0)
        output = file.read()
    assert result.returncode == code, output
    return output


def _gpus_for(command):
    """A launch script asks for NCCL, and so for a GPU for each rank."""
    line = " ".join(map(str, command))
    if "--nnodes=2" in line:  # Both agents' ranks would take the first GPU.
        return math.inf
    ranks = re.search(r"--nproc-per-node=(\d+)", line)
    return int(ranks[1]) if ranks else 2 if ".sh" in line else 1


def _kill_descendants(mark):
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get(MARK) == mark:
                process.kill()


def python(source, **options):
    return run(sys.executable, "-c", textwrap.dedent(source), **options)
