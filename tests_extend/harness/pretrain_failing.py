"""The example's entry script, with devices that die.

FAILURES maps a world size to `[device, where, iteration]`, where is "step" or "save". Steps
count from this process's first. The dying device leaves a file in the folder BROKEN, by which the
tests' check of devices knows it.
"""

import json
import os
import signal
import sys
from itertools import count
from pathlib import Path

from megatron.core.num_microbatches_calculator import get_num_microbatches

from examples import pretrain_text

LOCAL_RANK, PID = int(os.environ["LOCAL_RANK"]), os.getpid()
VISIBLE = os.environ.get("CUDA_VISIBLE_DEVICES")
DEVICE = VISIBLE.split(",")[LOCAL_RANK] if VISIBLE else str(LOCAL_RANK)
FAILURE = json.loads(os.environ["FAILURES"]).get(os.environ["WORLD_SIZE"])
FORWARD_PASSES = count()


def die_if(where, iteration):
    if [DEVICE, where, iteration] == FAILURE:
        Path(os.environ["BROKEN"], DEVICE).touch()
        os.kill(PID, signal.SIGKILL)  # A child may do the writing.
        os._exit(1)


def forward_step(batches, model):
    result = pretrain_text.forward_step(batches, model)
    die_if("step", next(FORWARD_PASSES) // get_num_microbatches() + 1)
    return result


def watch_files(event, arguments):
    if event == "open" and str(arguments[0]).endswith(".distcp") and "w" in str(arguments[1]):
        die_if("save", int(Path(arguments[0]).parent.name.removeprefix("iter_")))


if __name__ == "__main__":
    sys.addaudithook(watch_files)
    pretrain_text.main(forward_step=forward_step)
