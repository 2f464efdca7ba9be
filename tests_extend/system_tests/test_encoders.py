"""BERT and T5 against stock Megatron on one rank."""

import pytest

from tests_extend.harness.cases import EVEN, FULL_RECOMPUTE, Case, Parallel
from tests_extend.harness.training import assert_matches_one_rank, assert_same_training, train

pytestmark = pytest.mark.parity
either_kind = pytest.mark.parametrize("kind", ["bert", "t5"])
USUAL = {"position_embedding_type": "learned_absolute", "share_embeddings_and_output_weights": True}
UNEVEN = Case(heads=7, groups=7, lengths=(13, 3))


@either_kind
@pytest.mark.parametrize("parallel", [Parallel(2), Parallel(4, sequence=True)], ids=["tp", "sp"])
@pytest.mark.parametrize("model", [USUAL, {}], ids=["tied", "rope"])
def test_uneven_shards(kind, parallel, model):
    assert assert_matches_one_rank(UNEVEN.but(kind=kind, model=model), parallel).unaligned


@either_kind
def test_recomputation(kind):
    case = UNEVEN.but(kind=kind, config=FULL_RECOMPUTE)
    assert_matches_one_rank(case, Parallel(3, sequence=True))


@either_kind
def test_stocks_layers_on_an_uneven_sequence(kind):
    case = EVEN.but(kind=kind, groups=8, lengths=(13, 12, 6))
    assert not assert_matches_one_rank(case, Parallel(2, sequence=True)).unaligned


@either_kind
def test_shapes_that_divide_are_stock_bit_for_bit(kind):
    case = EVEN.but(kind=kind, groups=8)
    runs = (train(case, Parallel(2, sequence=True, stock=stock)) for stock in (False, True))
    assert_same_training(*runs, 0)


@pytest.mark.parametrize("lengths", [(13, 13), (13, 6)], ids=["fixed", "changing"])
def test_bert_in_a_pipeline(lengths):
    case = UNEVEN.but(kind="bert", lengths=lengths, named_weights=True, model=USUAL)
    assert_matches_one_rank(case, Parallel(2, pp=2, sequence=True))


def test_bert_with_the_distributed_optimizer():
    ddp = {"use_distributed_optimizer": True, "overlap_grad_reduce": True}
    assert_matches_one_rank(UNEVEN.but(kind="bert"), Parallel(2, dp=2, sequence=True, ddp=ddp))
