"""Translates MindSpeed's flags for which layers a model has, and on which pipeline stage."""

from __future__ import annotations

import json
import re
from itertools import accumulate, pairwise

from mindspeed_tp.mindspeed_flags.line import Line, Refusal

_PER_CHUNK = "num-layers-per-virtual-pipeline-stage"
_CHUNKS = "num-virtual-stages-per-pipeline-rank"
_MEGATRON_FLAGS = (
    "pipeline-model-parallel-layout",
    "decoder-first-pipeline-num-layers",
    "decoder-last-pipeline-num-layers",
)


def dense_layers_first(line: Line) -> None:
    """Translates --first-k-dense-replace. MindSpeed-LLM counts the MoE period from layer 0."""
    dense = line.number("first-k-dense-replace")
    if dense and "num-experts" in line:
        period, layers = line.number("moe-layer-freq", 1), range(line.number("num-layers"))
        kinds = [int(not period or (layer >= dense and layer % period == 0)) for layer in layers]
        line.set("moe-layer-freq", _as_list(kinds))


def stages(line: Line) -> None:
    """Translates the three flags that place layers on stages together, since they interact."""
    layers, ranks = line.number("num-layers"), line.number("pipeline-model-parallel-size", 1)
    if min(ranks, line.number(_CHUNKS, 1)) < 1:
        raise Refusal("A pipeline needs at least one stage")
    if "pipeline-num-transformer-layers" in line:
        counts = _nested_counts(line, ranks)
    elif "num-layer-list" in line:
        counts = _numbers(line, "num-layer-list")
        if len(counts) != ranks or sum(counts) != layers:
            raise Refusal(f"Give {ranks} numbers, one for each stage, that add up to {layers}")
    else:
        per_rank = layers // ranks
        chunks = line.number(_CHUNKS, max(per_rank // max(line.number(_PER_CHUNK, per_rank), 1), 1))
        if layers % (ranks * chunks):
            raise Refusal(f"{layers} layers do not divide into {ranks * chunks} stages")
        counts = [layers // (ranks * chunks)] * (ranks * chunks)

    idle = set(_numbers(line, "noop-layers"))
    if idle - set(range(layers)):
        raise Refusal(f"--noop-layers takes numbers from 0 to {layers - 1}")
    bounds = pairwise([0, *accumulate(counts)])
    kept = [[layer for layer in range(*stage) if layer not in idle] for stage in bounds]
    if idle and "num-experts" in line:
        _filter_moe_pattern(line, [layer for stage in kept for layer in stage])
    if clashing := [name for name in _MEGATRON_FLAGS if name in line]:
        raise Refusal(f"It does not go with --{clashing[0]}. Leave one out")
    line.set("num-layers", sum(map(len, kept)))
    line.drop("noop-layers", "num-layer-list", "pipeline-num-transformer-layers")
    if ranks > 1:
        layout = "|".join("t" * len(stage) for stage in kept)
        line.drop(_PER_CHUNK, _CHUNKS)
        line.set(_MEGATRON_FLAGS[0], f"E{layout}{'m' * line.number('mtp-num-layers', 0)}L")


def _filter_moe_pattern(line: Line, kept: list[int]) -> None:
    pattern = line.text("moe-layer-freq", "1")
    if re.fullmatch(r"-?[1-9]\d*", pattern):
        kinds = [int(layer % int(pattern) == 0) for layer in kept]
    elif re.fullmatch(r"\[[01](,[01])*\]", pattern) and len(pattern) // 2 > max(kept, default=0):
        kinds = [json.loads(pattern)[layer] for layer in kept]
    else:
        raise Refusal("Write --moe-layer-freq as a plain list of all layers, such as [0,1,1]")
    line.set("moe-layer-freq", _as_list(kinds))


def _nested_counts(line: Line, ranks: int) -> list[int]:
    """Parses each rank's chunks, as in `[[0,1],[1,1]*2]`, into layer counts in stage order."""
    text = line.text("pipeline-num-transformer-layers").replace(" ", "")
    for repeated in (r"(\d+)\*(\d{1,4})", r"(\[[\d,]*\])\*(\d{1,4})"):
        text = re.sub(repeated, lambda found: ",".join([found[1]] * int(found[2])), text)
    one = r"\[\d+(,\d+)*\]"
    by_rank = json.loads(text) if re.fullmatch(rf"\[{one}(,{one})*\]", text) else []
    if len(by_rank) != ranks or len(set(map(len, by_rank))) != 1:
        raise Refusal(f"Give {ranks} equally long lists of numbers, such as [[0,1],[2,1]]")
    return [count for chunk in zip(*by_rank, strict=True) for count in chunk]


def _numbers(line: Line, name: str) -> list[int]:
    if name in line and not re.fullmatch(r"\d+(,\d+)*", line.text(name)):
        raise Refusal(f"--{name} takes numbers with commas between them")
    return [int(number) for number in re.findall(r"\d+", line.text(name))]


def _as_list(kinds: list[int]) -> str:
    return "1" if all(kinds) else f"[{','.join(map(str, kinds))}]"
