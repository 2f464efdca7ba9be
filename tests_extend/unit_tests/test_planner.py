from itertools import combinations, pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.models import MODELS
from mindspeed_tp.layout import ModelShape, alternatives, cost, plan


@given(st.integers(1, 4), st.integers(1, 4), st.integers(1, 6), st.sampled_from([64, 8192]))
def test_no_split_of_the_heads_is_faster(groups, per_group, ranks, hidden):
    heads = groups * per_group
    ranks, shape = min(ranks, heads), ModelShape(hidden, heads, groups, 64, 99, True)
    costs = ([cost.head_cost(shape)] * per_group) * groups
    for last in range(per_group - 1, heads, per_group):
        costs[last] += cost.kv_cost(shape)
    fastest = min(
        max(sum(costs[a:b]) for a, b in pairwise((0, *cuts, heads)))
        for cuts in combinations(range(1, heads), ranks - 1)
    )
    assert max(cost.work(plan(shape, ranks), layers=1).blocks["attention"]) == fastest


@pytest.mark.parametrize("name", MODELS)
def test_real_models_are_aligned_and_balanced(name):
    shape, _ = MODELS[name]
    for ranks in range(2, min(shape.heads, 8) + 1):
        layout = plan(shape, ranks)
        for split in (layout.ffn, layout.vocabulary):
            assert split.total / (ranks * split.largest) > 0.99
        assert layout.vocabulary.even or all(start % 8 == 0 for start in layout.vocabulary.starts)


def test_remainders_go_to_the_rank_with_less_attention():
    layout = plan(ModelShape(64, 3, 3, 8, 11, False, 11), 2)
    assert layout.attention.heads.sizes == (1, 2)
    assert layout.ffn.sizes == layout.vocabulary.sizes == (6, 5)


def test_layouts_of_version_1():
    """Per-rank checkpoints rely on these. A planner that changes them needs a new version."""
    qwen, gpt2 = plan(MODELS["Qwen2.5-7B"][0], 7), plan(MODELS["GPT-2-XL"][0], 3)
    assert qwen.attention.heads.sizes == (4,) * 7
    assert qwen.ffn.sizes == (2720, 2720, 2720, 2688, 2720, 2688, 2688)
    assert (gpt2.attention.heads.sizes, gpt2.vocabulary.sizes) == ((8, 8, 9), (16768, 16768, 16721))


@pytest.mark.parametrize(
    ("name", "ranks", "heads", "groups", "smaller"),
    [("SmolLM2-135M", 2, 12, 4, 1), ("Falcon-7B", 8, 72, 1, 1), ("Llama-3-8B", 6, 48, 12, 4)],
)
def test_the_ways_around(name, ranks, heads, groups, smaller):
    shape, _ = MODELS[name]
    padded = alternatives.padded(shape, ranks)
    assert (padded.heads, padded.groups) == (heads, groups)
    assert alternatives.largest_dividing(shape, ranks) == smaller
