"""The host's work for one layer beside Transformer Engine (TE): Python calls, and launches.

These are counts, not timings, so the widths are small. A layer's count is the difference between
five layers and one, forward and backward. TE's compiled module may be the stand-in of the tests,
each call of which counts as one kernel.
"""

from __future__ import annotations

import json
import sys
from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from types import FrameType
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks import one_rank
from mindspeed_tp.backends.libraries import has_te
from mindspeed_tp.layout import ModelShape

RANKS = 8
#: One with 4 heads, one with 3 and their K and V, and the last, which has the spare rows.
KINDS_OF_RANK = (0, 1, RANKS - 1)
#: Qwen2.5-7B's heads, and the same padded for stock.
QWEN = ModelShape(64, 28, 4, 16, ffn=128, gated=True, vocabulary=256)
PADDED = replace(QWEN, heads=32, groups=8)
#: For each input, its tokens and its packed documents. Stock gets the next length that divides.
INPUTS = {
    "One sequence": (256, 0),
    "One sequence, uneven": (255, 0),
    "1 document": (256, 1),
    "64 documents": (256, 64),
    "64 documents, uneven": (255, 64),
}

_STAND_IN = ("transformer_engine_torch", "sitecustomize")
_ONLY_HERE = ("mindspeed_tp.backends.cpu", "mindspeed_tp_patches.devices.cpu", one_rank.__name__)
_PLUMBING = ("mindspeed_tp_patches.engine", "contextlib")
_ALLOCATIONS = ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")
_OTHER_VIEWS = ("_unsafe_view", "set_", "resize_", "_local_scalar_dense", "lift_fresh")


class HostWork(TorchDispatchMode):
    """Counts by name. As a mode it counts kernels and collectives, and `on_event` counts calls."""

    def __init__(self) -> None:
        super().__init__()
        self.calls, self.launches = Counter[str](), Counter[str]()
        self._stand_in: FrameType | None = None

    def on_event(self, frame: FrameType, event: str, _: object) -> None:
        if event == "return" and frame is self._stand_in:
            self._stand_in = None
        elif event == "call" and self._stand_in is None:
            module = frame.f_globals.get("__name__", "")
            if module.startswith(_STAND_IN):
                self._stand_in = frame
                if module != "sitecustomize" and not frame.f_code.co_name.startswith("get_"):
                    self.launches[f"TE's {frame.f_code.co_name}"] += 1
            elif not _is_only_here(frame):
                self.calls[f"{module}.{frame.f_code.co_name}"] += 1

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_free = op.is_view or op._opname in _ALLOCATIONS + _OTHER_VIEWS
        if self._stand_in is None and not is_free:
            self.launches[op._opname] += 1
        return op(*args, **kwargs or {})


def _is_only_here(frame: FrameType) -> bool:
    """Whether the call is the CPU backend's or the fake group's, or plumbing on their behalf."""
    while (module := frame.f_globals.get("__name__", "")).startswith(_PLUMBING) and frame.f_back:
        if frame.f_code.co_name == "patched":
            return frame.f_locals["wrapper"].__module__.startswith(_ONLY_HERE)
        frame = frame.f_back
    return module.startswith(_ONLY_HERE)


def _watched(step: Callable[[], None], mode: bool) -> HostWork:
    work = HostWork()
    with torch.autograd.set_multithreading_enabled(False), work if mode else nullcontext():
        sys.setprofile(work.on_event)
        try:
            step()
        finally:
            sys.setprofile(None)
    return work


def _of_model(model: Any, tokens: int, documents: int) -> dict[str, Counter[str]]:
    from megatron.core.packed_seq_params import PackedSeqParams

    ids, packing = torch.zeros(1, tokens, dtype=torch.long).cuda(), None
    if documents:
        ends = torch.linspace(0, tokens, documents + 1).int().cuda()
        longest = int(ends.diff().max())
        packing = PackedSeqParams("thd", ends, ends, max_seqlen_q=longest, max_seqlen_kv=longest)

    def step() -> None:
        model(ids, ids, None, labels=ids, packed_seq_params=packing).sum().backward()

    step()
    model.zero_grad()
    # A dispatch mode makes Python calls of its own, so the two are counted in separate steps.
    calls = _watched(step, mode=False).calls
    model.zero_grad()
    return {"calls": calls, "launches": _watched(step, mode=True).launches}


def of_rank(rank: int, stock: bool) -> dict[str, dict[str, Counter[str]]]:
    """For each input, a layer's calls and launches by name. It replaces the process's groups."""
    from megatron.core import tensor_parallel

    from benchmarks.megatron_model import make_config, make_model
    from mindspeed_tp_patches import stock_megatron

    one_rank.become(rank, RANKS)
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    shape, found = PADDED if stock else QWEN, {}
    options = {"add_qkv_bias": True, "apply_rope_fusion": True}
    with stock_megatron() if stock else nullcontext():
        configs = (make_config(shape, layers, torch.bfloat16, **options) for layers in (1, 5))
        models = [make_model(config, shape, 256, te=True).cuda() for config in configs]
        for name, (tokens, documents) in INPUTS.items():
            tokens += -tokens % RANKS if stock else 0
            one, five = (_of_model(model, tokens, documents) for model in models)
            found[name] = {
                kind: Counter({key: n / 4 for key, n in (five[kind] - one[kind]).items()})
                for kind in one
            }
            found[name]["other launches"] = one["launches"] - found[name]["launches"]
    return found


def measure() -> dict[str, dict[str, dict[str, float]]]:
    """Returns for each input the totals of stock and of our busiest rank."""
    runs = {"stock": [of_rank(0, True)], "ours": [of_rank(rank, False) for rank in KINDS_OF_RANK]}
    return {
        name: {
            code: {kind: max(each[name][kind].total() for each in ranks) for kind in ranks[0][name]}
            for code, ranks in runs.items()
        }
        for name in INPUTS
    }


if __name__ == "__main__":
    import mindspeed_tp.local_ranks.preload  # noqa: F401

    if not has_te():
        sys.exit("The suite `host` needs TE's Python package, which `make bench` installs.")
    print(json.dumps(measure()))
