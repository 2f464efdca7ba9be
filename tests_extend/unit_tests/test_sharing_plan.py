"""Who computes which part of attention, against a matrix of the keys that each query sees."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mindspeed_tp import environment
from mindspeed_tp.layout import ModelShape, cost, load_balancing, plan
from mindspeed_tp.layout.queries import Document, Queries, within
from mindspeed_tp.layout.step import Step


@st.composite
def queries(draw):
    documents, start = [], 0
    for length in draw(st.lists(st.integers(1, 30), min_size=1, max_size=4)):
        a, b = sorted(draw(st.integers(0, length)) for _ in range(2))
        own = draw(st.sampled_from([(range(length),), (range(a), range(b, length))]))
        padding = draw(st.integers(0, 2))
        documents.append(
            Document(range(start, start + length), within(own, range(length)), padding)
        )
        start += length + padding
    return Queries(tuple(documents), (draw(st.integers(-1, 9)), draw(st.integers(-1, 3))))


def seen_keys(documents, reach, first_key=0):
    """For each row."""
    before, after = (999 if side < 0 else side for side in reach)
    rows = []
    for each in documents:
        places = [place for span in each.spans for place in span]
        rows += [
            [first_key + key for n, key in enumerate(each.keys) if -before <= n - place <= after]
            for place in places
        ]
        rows += [[]] * each.padding
    return rows


@given(queries())
def test_pairs_are_counted(line):
    counts = np.cumsum([0, *map(len, seen_keys(line.documents, line.reach))])
    assert [line.pairs_before(row) for row in range(line.rows + 1)] == counts.tolist()


@given(queries(), st.integers(1, 4), st.integers(1, 4), st.integers(2, 8), st.integers(1, 60))
def test_each_query_is_computed_once_with_its_own_keys(line, groups, per_group, ranks, hidden):
    layout = plan(ModelShape(hidden, groups * per_group, groups, 8, 64, True), ranks)
    call = load_balancing.Call(layout.attention, cost.projections(layout), line, 2, 8, 8, 4)
    tasks = load_balancing.tasks_for(call, load_balancing.FREE)
    if tasks is None:
        assert not (layout.attention.splits_heads and line.pairs)
        return
    expected = seen_keys(line.documents, line.reach)
    computed = np.zeros((groups * per_group, line.rows), dtype=int)
    for task in tasks:
        assert set(task.heads) <= set(layout.attention.heads_by_rank[task.holder])
        assert seen_keys(task.documents, line.reach, task.keys.start) == [
            expected[r] for r in task.rows
        ]
        computed[np.ix_(task.heads, task.rows)] += 1
    assert (computed == 1).all()
    is_quicker = max(load_balancing.loads(call, tasks)) < max(load_balancing.loads(call, None))
    assert is_quicker or layout.attention.splits_heads


def test_the_gain_must_pay_for_the_bytes_and_the_call():
    call = Step(length=4096).attention(plan(ModelShape(192, 3, 1, 64, 512, True), 2))
    tasks = load_balancing.tasks_for(call, load_balancing.FREE)
    gain = max(load_balancing.loads(call, None)) - max(load_balancing.loads(call, tasks))
    left = gain - 100 * max(load_balancing.bytes_moved(call, tasks))
    assert (
        load_balancing.tasks_for(call, load_balancing.Cost(per_byte=100, per_call=left - 1))
        == tasks
    )
    assert load_balancing.tasks_for(call, load_balancing.Cost(per_byte=100, per_call=left)) is None


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("", None),
        ("0", None),
        (" True ", (0, 0, 0, 0)),
        ("7e2, 3e10,0,1.5e3", (700, 3e10, 0, 1500)),
    ],
)
def test_the_setting(value, expected, monkeypatch):
    monkeypatch.setenv("MINDSPEED_TP_SHARE", value)
    for device in ("cuda", "npu"):
        assert load_balancing.cost_on(device, environment.load_balancing()) == expected


@pytest.mark.parametrize(
    "value", ["2", "700,3e10", "1,2,3,-4", "1,2,3,nan", "1,2,3,inf", "a,b,c,d"]
)
def test_a_bad_setting_names_the_way_out(value, monkeypatch):
    monkeypatch.setenv("MINDSPEED_TP_SHARE", value)
    with pytest.raises(ValueError, match="mindspeed-tp doctor --ranks N"):
        environment.load_balancing()
