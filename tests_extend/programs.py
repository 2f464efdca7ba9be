"""Runs programs as a user would."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[1]
TORCHRUN = (sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1")
CLI = (sys.executable, "-m", "mindspeed_tp")


def run(*command, code=0, timeout=300, cwd=None, **variables):
    """Returns all that it printed. A variable given as None is unset."""
    environment = {k: v for k, v in (os.environ | variables).items() if v is not None}
    result = subprocess.run(
        list(map(str, command)),
        env=environment,
        cwd=cwd,
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        timeout=timeout,
        check=False,
    )
    assert result.returncode == code, result.stdout
    return result.stdout


def python(source, **options):
    return run(sys.executable, "-c", textwrap.dedent(source), **options)
