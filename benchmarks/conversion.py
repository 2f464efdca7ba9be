"""`import-hf` and `export-hf` on a synthetic mixture of experts, each in a process of its own."""

from __future__ import annotations

import json
import resource
import shutil
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import torch

from mindspeed_tp.checkpoint import export_hf, import_hf
from mindspeed_tp.hf.hf_files import new_weight_files
from mindspeed_tp.hf.mapping import Mapping
from mindspeed_tp.hf.naming import Naming
from mindspeed_tp.hf.tensor_files import Header

#: A layer has 0.4 GB in bf16.
CONFIG = {
    "model_type": "qwen3_moe",
    "hidden_size": 1024,
    "num_attention_heads": 8,
    "num_experts": 128,
    "moe_intermediate_size": 512,
    "vocab_size": 1000,
}
SHARD_SIZE = 500 * 10**6


def measure(
    rounds: int, depths: Sequence[int] = (1, 10), forms: Sequence[str] = ("one by one", "fused")
) -> list[dict[str, Any]]:
    results = []
    for form in forms:
        for layers in depths:
            with tempfile.TemporaryDirectory() as name:
                size = _write_model(Path(name, "source"), form, num_hidden_layers=layers)
                found = _run(Path(name), rounds)
            results += [
                {
                    "command": command,
                    "experts": form,
                    "bytes": size,
                    "seconds": statistics.median(seconds for seconds, _ in runs),
                    "peak_bytes": max(peak for _, peak in runs),
                }
                for command, runs in found.items()
            ]
    return results


def _write_model(folder: Path, form: str, **sizes: int) -> int:
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(CONFIG | sizes))
    entries = Mapping.of(CONFIG | sizes).entries(Naming(fused_experts=form == "fused"))
    headers = {
        name: Header.of(torch.bfloat16, shape)
        for entry in entries
        for name, shape in entry.hf_shapes().items()
    }
    writer = new_weight_files(folder, headers, 5 * 10**9)
    for entry in entries:
        for name, tensor in entry.split(torch.ones(entry.shape, dtype=torch.bfloat16)):
            writer.write(name, tensor, entry.row)
    return sum(header.nbytes for header in headers.values())


def _run(folder: Path, rounds: int) -> dict[str, list[tuple[float, int]]]:
    found = defaultdict(list)
    for _ in range(rounds):
        for command in ("import-hf", "export-hf"):
            with ProcessPoolExecutor(1, get_context("spawn")) as process:
                found[command].append(process.submit(_convert, command, folder).result())
        for name in ("imported", "exported"):
            shutil.rmtree(folder / name)
    return found


def _convert(command: str, folder: Path) -> tuple[float, int]:
    """The seconds, and the most that this process has had in memory."""
    with tempfile.TemporaryDirectory() as name:  # The start-up, with the imports of a first call.
        _write_model(Path(name, "source"), "one by one", num_hidden_layers=1, num_experts=8)
        import_hf(Path(name, "source"), Path(name, "imported"))
    start = time.perf_counter()
    if command == "import-hf":
        import_hf(folder / "source", folder / "imported")
    else:
        export_hf(folder / "imported", folder / "exported", max_shard_size=SHARD_SIZE)
    return time.perf_counter() - start, 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
