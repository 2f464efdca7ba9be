import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mindspeed_tp import UnsupportedError
from mindspeed_tp.layers import shard_spec
from mindspeed_tp.layout import HeadLayout, ModelShape, Split, plan


@st.composite
def shapes_and_ranks(draw):
    groups = draw(st.integers(1, 12))
    heads = groups * draw(st.integers(1, 12))
    ranks = draw(st.integers(1, min(heads, 16)))
    hidden, ffn, vocabulary = (draw(st.integers(ranks, 20000)) for _ in range(3))
    head_size, gated = draw(st.sampled_from([1, 8, 64])), draw(st.booleans())
    return ModelShape(hidden, heads, groups, head_size, ffn, gated, vocabulary), ranks


@pytest.mark.parametrize(
    ("length", "sizes"),
    [
        (10, (3, 3, 3, 1)),
        (9, (3, 2, 2, 2)),
        (12, (3, 3, 3, 3)),
        (1, (1, 0, 0, 0)),
        (3, (1, 1, 1, 0)),
    ],
)
def test_sequence_split(length, sizes):
    assert Split.of_sequence(length, 4).sizes == sizes


@given(st.integers(1, 5000), st.integers(1, 64))
def test_sequence_split_is_as_fast_as_a_balanced_one(length, ranks):
    split = Split.of_sequence(length, ranks)
    assert (split.total, split.largest) == (length, Split.balanced(length, ranks).largest)
    assert min(split.sizes) > 0 or length < ranks


def test_gated_columns_stay_paired():
    assert shard_spec.rows(gate=Split((3, 2)), up=Split((3, 2))).ranges == (
        (range(0, 3), range(5, 8)),
        (range(3, 5), range(8, 10)),
    )


def test_nine_heads_in_three_groups_on_two_ranks():
    layout = HeadLayout(Split((5, 4)), groups=3, head_size=1)
    assert layout.qkv_ranges == ((range(0, 7),), (range(7, 15),))
    assert (layout.owned_groups(0), layout.owned_groups(1)) == ([0], [1, 2])
    assert layout.kv_sources == (1, None)


@given(shapes_and_ranks())
def test_each_rank_has_the_rows_of_its_heads(drawn):
    shape, ranks = drawn
    layout, per_group = plan(shape, ranks).attention, shape.heads // shape.groups
    blocks = [
        block
        for group in range(shape.groups)
        for block in [("q", group * per_group + i) for i in range(per_group)] + [("kv", group)] * 2
    ]
    rows = [block for block in blocks for _ in range(shape.head_size)]
    assert layout.qkv.total == len(rows)
    for rank, (held,) in enumerate(layout.qkv_ranges):
        mine = set(rows[held.start : held.stop])
        heads = {number for kind, number in mine if kind == "q"}
        assert heads == set(layout.heads.rows(rank)) != set()
        lacking = {head // per_group for head in heads} - {n for kind, n in mine if kind == "kv"}
        source = layout.kv_sources[rank]
        assert lacking == (set() if source is None else {layout.owned_groups(source)[0]})


@given(shapes_and_ranks())
def test_a_size_that_divides_is_split_as_in_stock(drawn):
    shape, ranks = drawn
    layout = plan(shape, ranks)
    for size, split in ((shape.ffn, layout["ffn"]), (shape.vocabulary, layout["vocabulary"])):
        assert split.total == size
        assert split.even == (size % ranks == 0)
    assert min(layout["ffn"].sizes) > 0
    assert layout.attention.qkv.even or shape.groups % ranks


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        (ModelShape(64, 1, 1, 3, 64, False), "of 3 features over 4 .* at most 3"),
        (ModelShape(64, 9, 2, 8, 64, False), "9 attention heads do not form 2"),
        (ModelShape(64, 4, 4, 8, 3, False), "3 FFN columns over 4"),
    ],
)
def test_impossible_shapes(shape, message):
    with pytest.raises(UnsupportedError, match=message):
        plan(shape, 4)


def test_layout_and_command_line_do_not_import_torch():
    code = "import sys, mindspeed_tp.layout, mindspeed_tp.cli; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
