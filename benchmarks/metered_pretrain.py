"""Runs examples/pretrain_text.py, and prints each rank's peak memory during its steps."""

import os
from itertools import count

from benchmarks.memory import memory_meter
from examples import pretrain_text

if __name__ == "__main__":
    with memory_meter() as meter:
        calls = count()

        def forward_step(batches, model):
            if next(calls) == 0:  # Initialization on the CPU draws whole weights.
                meter.reset_peak()
            return pretrain_text.forward_step(batches, model)

        pretrain_text.main(forward_step=forward_step)
    print(f"peak bytes of rank {os.environ['RANK']}: {meter.peak}", flush=True)
