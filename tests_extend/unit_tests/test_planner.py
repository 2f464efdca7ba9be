import random
from dataclasses import replace
from itertools import combinations, pairwise, product

import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.models import MODELS
from mindspeed_tp import UnsupportedError, environment
from mindspeed_tp.layout import ModelShape, alternatives, cost, limits, plan, version_1, work
from mindspeed_tp.layout.load_balancing import COSTS
from mindspeed_tp.layout.patterns import DENSE_LAYER
from mindspeed_tp.layout.split import Split, logits_width
from mindspeed_tp.layout.step import Step


def drawn_shapes(count):
    """With a TP size each. The hidden sizes include some that make different splits tie."""
    draw = random.Random(0)
    for _ in range(count):
        heads = draw.randint(1, 15)
        groups = draw.choice([n for n in range(1, heads + 1) if heads % n == 0])
        hidden, head_size = draw.choice([1, 64, 1024, 2048, 8192]), draw.choice([1, 3, 64])
        shape = ModelShape(hidden, heads, groups, head_size, 99, True, 101, draw.random() < 0.2)
        yield shape, draw.randint(1, heads)


def best_of_all_splits(shape, ranks):
    """Version 1 of the layout, by its definition."""
    per_group = shape.heads // shape.groups

    def badness(bounds):
        loads = [
            (b - a) * cost.head_cost(shape)
            + (b // per_group - a // per_group) * cost.kv_cost(shape)
            for a, b in pairwise(bounds)
        ]
        cut_groups = sum(bound % per_group > 0 for bound in bounds)
        return max(loads), sum(load**2 for load in loads), cut_groups, bounds

    splits = ((0, *cuts, shape.heads) for cuts in combinations(range(1, shape.heads), ranks - 1))
    return tuple(b - a for a, b in pairwise(min(splits, key=badness)))


def test_heads_are_split_as_an_exhaustive_search_would_ties_included():
    for shape, ranks in drawn_shapes(600):
        assert plan(shape, ranks).attention.heads.sizes == best_of_all_splits(shape, ranks), shape


def test_padding_is_the_cheapest_of_all_shapes_that_divide():
    for shape, ranks in drawn_shapes(200):
        padded = alternatives.padded(shape, ranks)
        candidates = [
            replace(padded, heads=groups * size, groups=groups)
            for groups, size in product(range(shape.groups, 31), range(1, 31))
            if size >= shape.heads // shape.groups
        ]
        dividing = [each for each in candidates if not each.uneven_sizes(ranks)]
        assert padded == min(dividing, key=lambda each: work.of_stock(each, ranks, Step()).total)


@pytest.mark.parametrize(
    ("change", "ranks", "message"),
    [
        ({"heads": 10**6}, 3, "heads is 1,000,000, above .* 1,024"),
        ({}, 10**9, "size is 1,000,000,000, above .* 1,024"),
        ({"vocabulary": 10**20}, 3, "vocabulary is 100,.* 4,294,967,296"),
    ],
)
def test_sizes_beyond_the_limits_are_refused(change, ranks, message):
    with pytest.raises(UnsupportedError, match=message):
        plan(replace(ModelShape(64, 4, 1, 8, 99, True), **change), ranks)


def test_sizes_at_the_limits_are_planned():
    widest = limits.MAX_WIDTH
    layout = plan(ModelShape(widest, limits.MAX_HEADS, 8, 128, widest, True, widest), 700)
    assert set(layout.attention.heads.sizes) == {1, 2}
    assert layout["ffn"].total == layout["vocabulary"].total == widest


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
    shards = plan(shape, ranks).attention.heads
    assert max(sum(costs[head] for head in shards.rows(r)) for r in range(ranks)) == fastest


@pytest.mark.parametrize("name", MODELS)
def test_real_models_are_aligned_and_balanced(name):
    shape, _ = MODELS[name]
    for ranks in range(2, min(shape.heads, 8) + 1):
        layout = plan(shape, ranks)
        for split in (layout["ffn"], layout["vocabulary"]):
            assert split.total / (ranks * split.largest) > 0.99
        assert layout["vocabulary"].even or all(
            start % 8 == 0 for start in layout["vocabulary"].starts
        )


def test_remainders_go_to_the_rank_with_less_attention():
    layout = plan(ModelShape(64, 3, 3, 8, 11, False, 11), 2)
    assert layout.attention.heads.sizes == (1, 2)
    assert layout["ffn"].sizes == (6, 5)


@given(st.integers(1, 300), st.integers(1, 9))
def test_a_ranks_tokens_begin_at_rank_x_width(tokens, ranks):
    split, width = Split.of_vocabulary(tokens, ranks), logits_width(tokens, ranks)
    assert split.total == tokens and split.largest <= width
    assert all(split.starts[rank] == rank * width for rank in range(ranks) if split.sizes[rank])
    assert width * ranks == tokens if tokens % ranks == 0 else width % 8 == 0 and width != tokens


def test_layouts_of_version_2():
    """Per-rank checkpoints rely on these. A planner that changes them needs a new version."""
    qwen, gpt2 = plan(MODELS["Qwen2.5-7B"][0], 7), plan(MODELS["GPT-2-XL"][0], 3)
    assert qwen.attention.heads.sizes == (4,) * 7
    assert qwen["ffn"].sizes == (2720, 2720, 2720, 2688, 2720, 2688, 2688)
    assert (gpt2.attention.heads.sizes, gpt2["vocabulary"].sizes) == (
        (8, 8, 9),
        (16760, 16760, 16737),
    )
    assert version_1.vocabulary_splits(gpt2["vocabulary"], gpt2)[0].sizes == (16768, 16768, 16721)


@pytest.mark.parametrize(
    ("name", "ranks", "heads", "groups", "smaller"),
    [("SmolLM2-135M", 2, 12, 4, 1), ("Falcon-7B", 8, 72, 1, 1), ("Llama-3-8B", 6, 48, 12, 4)],
)
def test_the_ways_around(name, ranks, heads, groups, smaller):
    shape, _ = MODELS[name]
    padded = alternatives.padded(shape, ranks)
    assert (padded.heads, padded.groups) == (heads, groups)
    assert alternatives.largest_dividing(shape, ranks) == smaller


@pytest.mark.parametrize(("length", "least"), [(2048, 0.97), (32768, 0.99)])
def test_device_use_of_real_models_at_tp_2_to_16(length, least):
    uses = []
    for (shape, layers), ranks in product(MODELS.values(), range(2, 17)):
        step = Step(DENSE_LAYER * layers, length)
        done = work.of_layout(plan(shape, ranks), step, COSTS["cpu"])
        uses.append(done.device_use(work.of_stock(shape, ranks, step).total))
    assert len(uses) == 225 and max(uses) < 1 + 1e-9
    assert sum(uses) / len(uses) > least


def test_weighted_heads_finish_as_soon_as_any_split():
    draw = random.Random(1)
    for shape, ranks in drawn_shapes(300):
        speeds = tuple(draw.choice([300, 1500, 2000, 3000]) for _ in range(ranks))
        per_group, head, kv = (
            shape.heads // shape.groups,
            cost.head_cost(shape),
            cost.kv_cost(shape),
        )

        def time(bounds, speeds=speeds, per_group=per_group, head=head, kv=kv):
            """A rank with one head takes as long as it must, so only the others count."""
            return max(
                ((b - a) * head + (b // per_group - a // per_group) * kv) / speed * (b - a > 1)
                for (a, b), speed in zip(pairwise(bounds), speeds, strict=True)
            )

        heads = plan(replace(shape, speeds=speeds), ranks)["heads"]
        cuts = combinations(range(1, shape.heads), ranks - 1)
        best = min(time((0, *each, shape.heads)) for each in cuts)
        assert all(heads.sizes) and heads.total == shape.heads
        assert time((*heads.starts, shape.heads)) <= max(best, (head + kv) / min(speeds)) * 1.001


@given(st.integers(1, 5000), st.lists(st.integers(30, 3000), min_size=1, max_size=8))
def test_no_row_can_move_to_a_rank_that_would_finish_it_sooner(total, speeds):
    sizes = Split.by_speed(total, speeds).sizes
    assert sum(sizes) == total and (all(sizes) or total < len(speeds))
    soonest = min((size + 1) / speed for size, speed in zip(sizes, speeds, strict=True))
    assert all(n == 1 or n / speed <= soonest for n, speed in zip(sizes, speeds, strict=True))


def test_a_weighted_ffn_stays_aligned():
    shape = replace(MODELS["Qwen2.5-7B"][0], speeds=(3000, 3000, 1000))
    assert plan(shape, 3)["ffn"].sizes == (8192, 8064, 2688)
    assert all(size % 128 == 0 for size in plan(shape, 3, unit=16, block=128)["ffn"].sizes)


@pytest.mark.parametrize("text", ["2,0", "2,-1", "2,", "2 1", "nan,1", "inf,1", "1000,1", "a,b"])
def test_bad_weights_are_named(text):
    with pytest.raises(ValueError, match="one positive number for each tensor-parallel rank"):
        environment.parse_weights(text)
