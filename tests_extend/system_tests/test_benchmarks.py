"""The benchmarks run, and what they count is right. Nothing here depends on a clock."""

import json
import math
import sys
from contextlib import closing

import pytest

from benchmarks import conversion, counts, outages
from benchmarks.contenders import Contender, prepare, race, ways_around
from benchmarks.models import MODELS
from mindspeed_tp.backends.libraries import has_te
from mindspeed_tp.layout import ModelShape
from mindspeed_tp.local_ranks.pool import RankPool
from tests_extend.harness.programs import ROOT, run

pytestmark = pytest.mark.long


def test_one_command_writes_json_and_a_plot(tmp_path):
    flags = "--suites models --models SmolLM2-135M --lengths 7 --rounds 2"
    run(sys.executable, "-m", "benchmarks", *flags.split(), "--out", tmp_path, cwd=ROOT)
    (result,) = json.loads((tmp_path / "results.json").read_text())["models"]
    assert result["contenders"]["padded, DTensor"]["heads"] == 12
    assert (tmp_path / "steps.png").stat().st_size > 0


@pytest.mark.parametrize(("name", "ranks"), [("Qwen2.5-7B", 3), ("Gemma-3-1B", 6)])
def test_the_planner_predicts_the_traced_counts(name, ranks):
    with closing(RankPool(1)) as pool:
        ((pair,),) = pool.run(counts.count_pair, *MODELS[name], ranks, [2048])
    assert max(pair["prediction_errors"].values()) < 1e-9
    assert pair["device_use"] > pair["predicted_use_without_sharing"]


def test_no_tensor_grows_with_the_square_of_the_sequence():
    shape, needs = ModelShape(18, 9, 3, 8, 31, True, 33), []
    for length in (255, 1023):
        with closing(RankPool(2)) as pool:
            (peak, resting), _ = pool.run(prepare, Contender("adaptor", shape, 1, length, 2))
        needs.append((peak - resting) / length)
    assert needs[1] == pytest.approx(needs[0], rel=0.2)


@pytest.mark.te
@pytest.mark.skipif(not has_te(), reason="needs Transformer Engine")
def test_our_te_layers_run_beside_padded_stock_with_te():
    contenders = ways_around(ModelShape(18, 9, 3, 8, 31, True, 33), 1, 7, 2)
    with_te = {name: each for name, each in contenders.items() if "TE" in name}
    results = race(with_te, 2, reference="mindspeed-tp with TE")
    assert [each["heads"] for each in results.values()] == [9, 12]


@pytest.mark.te
@pytest.mark.long
@pytest.mark.skipif(not has_te(), reason="needs Transformer Engine")
def test_a_layer_costs_the_host_little_more_than_padded_stock(tmp_path):
    output = run(sys.executable, "-m", "benchmarks", "--suites=host", "--out", tmp_path, cwd=ROOT)
    assert "| 64 documents |" in output
    for counts_of in json.loads((tmp_path / "results.json").read_text())["host"].values():
        stock, ours = counts_of["stock"], counts_of["ours"]
        assert stock["calls"] < ours["calls"] <= 1.1 * stock["calls"]
        assert stock["launches"] < ours["launches"] <= stock["launches"] + 4


def test_conversions_are_measured(monkeypatch):
    monkeypatch.setitem(conversion.CONFIG, "num_experts", 8)
    found = conversion.measure(rounds=1, depths=[1], forms=["fused"])
    assert [each["command"] for each in found] == ["import-hf", "export-hf"]
    assert all(each["peak_bytes"] > each["bytes"] > 8 * 3 * 2**20 for each in found)


def test_the_simulation_of_failures_agrees_with_the_closed_form():
    found = outages.measure(failures=2000)[8]
    is_whole = math.exp(-8 * outages.HOURS_TO_REPAIR / outages.HOURS_TO_FAIL)
    assert found["dropping replicas"] == pytest.approx(is_whole, abs=1e-3)
    assert 1 - found["this design"] == pytest.approx((1 - is_whole) / 8, rel=0.3)
