"""Pipelines and packed sequences, against stock Megatron on one rank."""

import pytest

from tests_extend.harness.cases import EVEN, FULL_RECOMPUTE, LLAMA, Case, Parallel
from tests_extend.harness.training import (
    assert_matches_one_rank,
    assert_same_training,
    oracle,
    train,
)

pytestmark = pytest.mark.parity
TIED = {"share_embeddings_and_output_weights": True}
FIXED, CHANGING = (13,) * 4, (13, 6, 1, 10)
PIPELINE = Parallel(2, pp=2, sequence=True)


@pytest.mark.parametrize("chunks", [None, 2], ids=["plain", "interleaved"])
@pytest.mark.parametrize("lengths", [FIXED, CHANGING], ids=["fixed", "changing"])
@pytest.mark.parametrize("case", [Case(), EVEN], ids=["uneven", "even"])
@pytest.mark.brief
def test_schedules_with_tied_embeddings(case, lengths, chunks):
    case = case.but(layers=4, lengths=lengths, named_weights=True, model=TIED, steps=2)
    assert_matches_one_rank(case, Parallel(2, pp=2, chunks=chunks, sequence=True))


@pytest.mark.parametrize(
    "change",
    [
        {"config": FULL_RECOMPUTE},
        {"config": {"calculate_per_token_loss": True}},
        {"mask": "left padding", "model": {"position_embedding_type": "learned_absolute"}},
        {"mask": "random", "config": FULL_RECOMPUTE},
    ],
    ids=["recomputation", "per-token loss", "padding mask", "a mask per microbatch"],
)
def test_features_with_several_lengths_in_flight(change):
    assert_matches_one_rank(
        Case(lengths=(13, 6, 3, 10), named_weights=True).but(**change), PIPELINE
    )


def test_without_sequence_parallelism():
    assert_matches_one_rank(Case(lengths=CHANGING, named_weights=True), Parallel(2, pp=2))


@pytest.mark.long
def test_25_heads_at_sequence_1026_on_four_stages():
    case = Case(heads=25, groups=5, head_size=2, layers=4, lengths=(1026,), batch=1, steps=2)
    assert_matches_one_rank(case.but(named_weights=True), Parallel(2, pp=4, sequence=True))


@pytest.mark.parametrize("parallel", [Parallel(4, sequence=True), PIPELINE], ids=["tp", "pipeline"])
@pytest.mark.parametrize(
    ("documents", "change"),
    [
        ("packed", {"config": LLAMA}),
        ("packed", {"model": {"position_embedding_type": "learned_absolute"}}),
        ("padded", {"config": FULL_RECOMPUTE}),
    ],
    ids=["rope", "learned positions", "padded and recomputed"],
)
def test_packed_documents_equal_the_documents_apart(documents, change, parallel):
    case = Case(lengths=(13, 7, 11), batch=1, named_weights=True).but(**change)
    run = train(case.but(documents=documents), parallel)
    assert_same_training(run, oracle(case.but(documents="apart")))
