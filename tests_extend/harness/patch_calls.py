"""Writes down which patches a run calls, in all its processes, for `ci/check_cells`."""

import os
from pathlib import Path

import torch

from mindspeed_tp_patches.engine import Call


def record():
    """Each process appends a patch's target to the run's file when it first calls that patch."""
    if "OUTCOMES_FILE" not in os.environ:
        return
    file = Path(os.environ["OUTCOMES_FILE"]).with_suffix(".patches")
    file.parent.mkdir(parents=True, exist_ok=True)
    seen, initialize = set(), Call.__init__

    def recording(call, target, args, kwargs):
        if not torch.compiler.is_compiling() and target.path not in seen:
            seen.add(target.path)
            with file.open("a") as lines:
                lines.write(f"{target.path}\n")
        initialize(call, target, args, kwargs)

    Call.__init__ = recording
