"""Writes down which patches a run calls, in all its processes, for `ci/check_cells`."""

import os
from functools import cache
from pathlib import Path

import torch

from mindspeed_tp_patches.engine import Call

_initialize = Call.__init__


def record():
    if "OUTCOMES_FILE" in os.environ:
        Call.__init__ = _initialize_and_write


def _initialize_and_write(call, target, args, kwargs):
    if not torch.compiler.is_compiling():
        _write(target.path)
    _initialize(call, target, args, kwargs)


@cache
def _write(path):
    """Each process appends a patch's target when it first calls that patch."""
    file = Path(os.environ["OUTCOMES_FILE"]).with_suffix(".patches")
    file.parent.mkdir(parents=True, exist_ok=True)
    with file.open("a") as lines:
        lines.write(f"{path}\n")
