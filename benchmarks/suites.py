"""What is measured. Each suite returns plain data."""

from __future__ import annotations

import json
import os
import subprocess
import sys
from contextlib import closing
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from tqdm import tqdm

from benchmarks import (
    conversion,
    counts,
    outages,
    parts,
    plan_memory,
    recovery,
    rounding,
    slow_rank,
    true_size,
)
from benchmarks.contenders import (
    CROWDED,
    NOT_SHARING,
    ONE_RANK,
    OURS,
    PADDED,
    Contender,
    on_our_kernels,
    prepare,
    profile,
    race,
    ways_around,
)
from benchmarks.models import MODELS
from mindspeed_tp import environment
from mindspeed_tp.backends import current_backend
from mindspeed_tp.layout import ModelShape, alternatives, axes, load_balancing, plan, work
from mindspeed_tp.layout.mixers import Mixer
from mindspeed_tp.layout.patterns import DENSE_LAYER
from mindspeed_tp.layout.step import Step
from mindspeed_tp.local_ranks.pool import RankPool

HEADLINE_MODEL, HEADLINE_LENGTH = "SmolLM2-135M", 1023
THREE_HEADS = ModelShape(192, 3, 1, 64, ffn=512, gated=True, vocabulary=256)


@dataclass(frozen=True)
class Settings:
    ranks: int
    layers: int
    rounds: int
    models: list[str]
    lengths: list[int]


def _layers_only(name: str) -> ModelShape:
    """With a vocabulary too small to matter."""
    return replace(MODELS[name][0], vocabulary=256)


def _race(name: str, shape: ModelShape, layers: int, length: int, ranks: int, rounds: int) -> Any:
    results = race(ways_around(shape, layers, length, ranks), rounds)
    balancing_cost = load_balancing.cost_on(current_backend().device, environment.load_balancing())
    counted = work.of_layout(plan(shape, ranks), Step(DENSE_LAYER * layers, length), balancing_cost)
    share = counted.critical_path / counted.total
    results["limit"] = {
        key: {statistic: share * value for statistic, value in results[ONE_RANK][key].items()}
        for key in ("seconds", "relative_time")
    }
    sizes = {"layers": layers, "length": length, "vocabulary": shape.vocabulary}
    return {"model": name, **sizes, "contenders": results}


def padding(settings: Settings) -> Any:
    """Against padding on the same kernels. For 3 heads in 1 group, that is 4 heads in 2."""
    real, name = _layers_only(HEADLINE_MODEL), f"{HEADLINE_MODEL}'s layers"
    models = [("3 heads", THREE_HEADS, 2, 4096), (name, real, 1, 4095), (name, real, 2, 1023)]
    results = []
    for model, shape, depth, length in models:
        contenders = on_our_kernels(shape, depth * settings.layers, length, settings.ranks)
        if shape == THREE_HEADS and settings.ranks == 2:
            wider = replace(shape, heads=4, groups=2)
            contenders[PADDED] = replace(contenders[PADDED], shape=wider)
        sizes = {"layers": contenders[OURS].layers, "length": length, "vocabulary": 256}
        results.append(
            {"model": model, **sizes, "contenders": race(contenders, 4 * settings.rounds)}
        )
    return results


def hybrid(settings: Settings) -> Any:
    """Three layers of Gated DeltaNet to one of attention, whose 9 heads are in 3 groups too."""
    mixer = Mixer(axes.GDN_HEADS, ("value heads", "key heads"), 9, 3, 64, 64, 2, 1)
    shape, depth = replace(_layers_only(HEADLINE_MODEL), mixers=(mixer,)), 4 * settings.layers
    contenders = on_our_kernels(shape, depth, HEADLINE_LENGTH, settings.ranks)
    del contenders[NOT_SHARING]
    name = f"{HEADLINE_MODEL}'s layers with Gated DeltaNet"
    sizes = {"layers": depth, "length": HEADLINE_LENGTH, "vocabulary": shape.vocabulary}
    return [{"model": name, **sizes, "contenders": race(contenders, 3 * settings.rounds)}]


def time_shares(settings: Settings) -> Any:
    if current_backend().device != "cpu":
        return {}
    shape = _layers_only(HEADLINE_MODEL)
    contenders = on_our_kernels(shape, 2 * settings.layers, HEADLINE_LENGTH, settings.ranks)
    return {name: profile(contenders[name], 3 * settings.rounds) for name in (OURS, CROWDED)}


def bf16(settings: Settings) -> Any:
    return rounding.measure(steps=15 * settings.rounds)


def layers(settings: Settings) -> Any:
    shape, depth, rounds = _layers_only(HEADLINE_MODEL), 2 * settings.layers, 3 * settings.rounds
    return [
        _race(f"{HEADLINE_MODEL}'s layers", shape, depth, HEADLINE_LENGTH, settings.ranks, rounds)
    ]


def models(settings: Settings) -> Any:
    """The vocabulary shrinks with the layers, so that the output layer keeps its true share."""
    results = []
    for name, length in tqdm([(m, n) for m in settings.models for n in settings.lengths], "models"):
        shape, depth = MODELS[name]
        assert shape.vocabulary is not None
        shape = replace(shape, vocabulary=shape.vocabulary * settings.layers // depth)
        results.append(_race(name, shape, settings.layers, length, settings.ranks, settings.rounds))
    return results


def dividing(settings: Settings) -> Any:
    """What the plugin costs a model that does not need it."""
    shape = alternatives.padded(_layers_only(HEADLINE_MODEL), settings.ranks)
    length = alternatives.round_up(HEADLINE_LENGTH, settings.ranks)
    stock = Contender("stock", shape, settings.layers, length, settings.ranks)
    contenders = {
        "stock": stock,
        OURS: replace(stock, code="adaptor"),
        "forced onto our layers": replace(stock, code="forced"),
    }
    return race(contenders, 6 * settings.rounds, reference="stock")


def memory(settings: Settings) -> Any:
    """What a step needs on top of weights, gradients and optimizer state."""
    results = {}
    for length in (512, 1024, 2048, 3072, 4096, 5120):
        shape = _layers_only(HEADLINE_MODEL)
        with closing(RankPool(settings.ranks)) as pool:
            used = pool.run(
                prepare, Contender("adaptor", shape, settings.layers, length, settings.ranks)
            )
        results[length] = max(peak - resting for peak, resting in used)
    return results


def collectives_and_linears(settings: Settings) -> Any:
    return parts.measure(settings.ranks, 6 * settings.rounds)


def conversions(settings: Settings) -> Any:
    return conversion.measure(rounds=max(settings.rounds // 2, 1))


def counted(settings: Settings) -> Any:
    pairs = [(name, tp) for name in MODELS for tp in range(2, 17)]
    with closing(RankPool(1)) as pool:
        return [
            {"model": name} | at_one_length
            for name, tp in tqdm(pairs, "counts")
            for at_one_length in pool.run(counts.count_pair, *MODELS[name], tp)[0]
        ]


def host(settings: Settings) -> Any:
    """Always on the CPU, with TE's Python package from `make bench` over the tests' stand-in."""
    root, te = Path(__file__).parents[1], Path(sys.prefix, "transformer-engine")
    folders = root / "tests_extend/te_stand_in", te, os.environ.get("PYTHONPATH")
    path = os.pathsep.join(map(str, filter(None, folders)))
    variables = os.environ | {"PYTHONPATH": path, environment.DEVICE: "cpu"}
    command = sys.executable, "-W", "ignore", "-m", "benchmarks.host_work"
    return json.loads(subprocess.check_output(command, cwd=root, env=variables).splitlines()[-1])


def rank(settings: Settings) -> Any:
    with closing(RankPool(1)) as pool:
        return pool.run(true_size.measure, settings.rounds)[0]


def weights(settings: Settings) -> Any:
    """A rank at half speed. With fewer layers, the vocabulary shrinks to keep its true share."""
    if not current_backend().is_host:
        return {}
    (shape, depth), layers = MODELS[HEADLINE_MODEL], 2 * settings.layers
    assert shape.vocabulary is not None
    vocabularies = {"256 tokens": 256, "the real share": shape.vocabulary * layers // depth}
    return {
        name: slow_rank.race(replace(shape, vocabulary=size), layers, 2048, 2 * settings.rounds)
        for name, size in vocabularies.items()
    }


def _has_training() -> bool:
    """Whether Megatron has its trainer, as from 0.19 on."""
    return find_spec("megatron.training") is not None


def restart(settings: Settings) -> Any:
    return (
        {"4 ranks to 3": recovery.measure(max(settings.rounds // 2, 2))} if _has_training() else {}
    )


def planned_memory(settings: Settings) -> Any:
    return plan_memory.measure() if _has_training() else {}


def failures(settings: Settings) -> Any:
    return outages.measure()


SUITES = {
    "padding": padding,
    "hybrid": hybrid,
    "profile": time_shares,
    "layers": layers,
    "models": models,
    "dividing": dividing,
    "memory": memory,
    "parts": collectives_and_linears,
    "bf16": bf16,
    "counts": counted,
    "conversion": conversions,
    "rank": rank,
    "host": host,
    "weights": weights,
    "restart": restart,
    "planned-memory": planned_memory,
    "failures": failures,
}
