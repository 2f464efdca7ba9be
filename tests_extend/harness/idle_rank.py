"""A rank that trains nothing: it says how it was started, and does what the test's files ask.

The folder is that of `--save`. Each order is a file there, which the rank that obeys it removes.
"""

import json
import os
import sys
import time
from pathlib import Path

folder = Path(sys.argv[sys.argv.index("--save") + 1])
names = "RANK", "LOCAL_RANK", "WORLD_SIZE", "CUDA_VISIBLE_DEVICES", "MINDSPEED_TP_WEIGHTS"
started = {name: os.environ.get(name) for name in names} | {"words": " ".join(sys.argv[1:])}
sys.stdout.write(f"started {json.dumps(started)}\n")
sys.stdout.flush()
while not (folder / "finish").exists():
    if (folder / "always fail").exists():
        sys.exit(3)
    if (order := folder / f"fail {os.environ['RANK']}").exists():
        order.unlink()
        sys.exit(3)
    time.sleep(0.05)
