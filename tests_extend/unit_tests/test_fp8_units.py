"""The planner with a unit that every width must be a multiple of."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.models import MODELS
from mindspeed_tp import UnsupportedError
from mindspeed_tp.cli import main
from mindspeed_tp.layout import ModelShape, fp8, plan
from mindspeed_tp.layout.decision import Stock, decide, plan_in_units
from mindspeed_tp.layout.model import Experts
from mindspeed_tp.layout.options import Options


@given(
    unit=st.sampled_from([16, 32, 128]),
    ranks=st.integers(1, 8),
    sizes=st.tuples(*[st.integers(8, 60)] * 3),
    groups=st.integers(1, 6),
)
def test_widths_of_whole_units_are_cut_in_units_and_evenly(unit, ranks, sizes, groups):
    ffn, width, shared = (unit * size for size in sizes)
    experts = Experts(width, ranks, shared)
    shape = ModelShape(
        9 * unit, 8 * groups, groups, unit, ffn, True, 1001, experts=experts, mtp=True
    )
    layout = plan_in_units(shape, ranks, unit=unit)
    widths = [layout[a] for a in ("ffn", "expert_width", "shared_expert_width", "mtp_projection")]
    for split in (*layout.attention_widths().values(), *widths):
        assert all(size > 0 and size % unit == 0 for size in split.sizes)
    for split, total in (
        (layout["ffn"], ffn),
        (layout["expert_width"], width),
        (layout["shared_expert_width"], shared),
    ):
        assert split.total == total
        assert split.largest <= max(-(-total // unit // ranks) * unit, total / ranks / 0.99)


@pytest.mark.parametrize("name", MODELS)
def test_real_models_fit_on_up_to_eight_ranks(name):
    shape, _ = MODELS[name]
    for ranks in range(2, min(8, shape.heads) + 1):
        assert all(size % 16 == 0 for size in plan_in_units(shape, ranks, unit=16)["ffn"].sizes)


def test_narrow_heads_are_dealt_out_in_pairs():
    shape = ModelShape(64, 14, 7, 72, 256, True)
    assert plan(shape, 4).attention.heads.sizes == (3, 3, 4, 4)
    assert sorted(plan_in_units(shape, 4, unit=16).attention.heads.sizes) == [2, 4, 4, 4]


def test_stock_stays_only_where_its_equal_shards_are_whole_units():
    options = Options(unit=16)
    assert isinstance(decide(ModelShape(64, 8, 4, 16, 128, True), 4, options), Stock)
    decision = decide(ModelShape(64, 8, 4, 16, 160, True), 4, options)
    assert sorted(decision.layout["ffn"].sizes) == [32, 32, 48, 48]
    assert [each.text for each in decision.reasons.items] == ["equal FP8 shards of 40 in ffn"]


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        (ModelShape(64, 9, 3, 16, 80, True), "ffn on 8 ranks is .* size of 5, or turn FP8 off"),
        (ModelShape(64, 9, 3, 16, 250, True), "No tensor-parallel size near this one helps"),
        (ModelShape(64, 12, 6, 8, 256, True), "qkv on 8 ranks is .* size of 6,"),
    ],
)
def test_a_refusal_names_the_nearest_size_that_fits(shape, message):
    with pytest.raises(UnsupportedError, match=message):
        decide(shape, 8, Options(unit=16))


@pytest.mark.parametrize(
    ("rows", "batch", "ranks", "padded"), [(7, 1, 2, 8), (7, 1, 3, 16), (7, 4, 2, 8), (5, 16, 3, 5)]
)
def test_rows_are_padded_to_both_units_of_tokens(rows, batch, ranks, padded):
    assert fp8.padded_rows(rows, batch, ranks, fp8.PER_TENSOR) == padded


def test_plan_takes_the_flag(capsys):
    flags = """plan --json --tp 4 --num-layers 1 --hidden-size 64 --num-attention-heads 4
        --ffn-hidden-size 160 --vocab-size 100 --fp8-format hybrid"""
    main(flags.split())
    assert "equal FP8 shards of 40 in ffn" in json.dumps(json.loads(capsys.readouterr().out))
