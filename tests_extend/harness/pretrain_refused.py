"""Runs examples/pretrain_text.py, and has each rank print the refusal that it meets."""

import runpy
from pathlib import Path

from mindspeed_tp import UnsupportedError

if __name__ == "__main__":
    try:
        runpy.run_path(Path(__file__).parents[2] / "examples/pretrain_text.py", run_name="__main__")
    except UnsupportedError as error:
        print(f"\nREFUSED {error}\n", end="", flush=True)
