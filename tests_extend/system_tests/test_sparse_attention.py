"""Sparse attention against stock on one rank, which rotates by a true Hadamard matrix."""

from dataclasses import replace

import pytest

from mindspeed_tp.backends.libraries import has_te
from mindspeed_tp.local_ranks.pool import RankFailure
from mindspeed_tp_patches.engine.versions import Releases
from tests_extend.harness.cases import EVEN, FULL_RECOMPUTE, LLAMA, MLA, MOE, Case, Parallel
from tests_extend.harness.hybrids import SPARSE
from tests_extend.harness.training import assert_matches_one_rank, assert_same_training, train
from tests_extend.system_tests.te import test_fp8
from tests_extend.system_tests.te.test_checkpoints import there_and_back
from tests_extend.system_tests.test_checkpoints import SHARDED

pytestmark = [pytest.mark.parity, pytest.mark.te, pytest.mark.by_version]
needs_te = pytest.mark.skipif(not has_te(), reason="Stock's sparse attention needs TE.")
OPTIONS = {"te_spec": True, "named_weights": True, "steps": 2, "config": LLAMA | MLA | SPARSE}
BASE = Case(heads=5, groups=5).but(**OPTIONS)
TWO, THREE = Parallel(2, sequence=True), Parallel(3, sequence=True)
FEATURES = {
    "uneven heads and tokens": (BASE, THREE),
    "uneven heads": (BASE.but(lengths=(12,)), TWO),
    "fewer tokens than ranks": (BASE.but(lengths=(2, 1)), THREE),
    "the loss on the chosen keys": (BASE.but(config={"dsa_indexer_use_sparse_loss": True}), TWO),
    "experts": (BASE.but(config=MOE | {"moe_grouped_gemm": True}), TWO),
    "the collectives of NCCL": (
        BASE,
        replace(TWO, environment={"MINDSPEED_TP_COLLECTIVES": "padded"}),
    ),
    "recomputed": (BASE.but(config=FULL_RECOMPUTE), TWO),
    "a pipeline": (BASE.but(lengths=(13, 7)), replace(TWO, pp=2)),
    "our own linears": (BASE, replace(TWO, environment={"MINDSPEED_TP_FORCE": "1"})),
}
if Releases(before="0.19").hold():  # Later ones insist on sequence parallelism.
    FEATURES["no sequence parallelism"] = BASE, Parallel(2)
else:
    SELECTIVE = {"recompute_granularity": "selective", "recompute_modules": ["core_attn"]}
    # Without it, stock multiplies the indexer's loss by the context-parallel size.
    PER_TOKEN = {"calculate_per_token_loss": True}
    FEATURES |= {
        "MTP": (BASE.but(config={"mtp_num_layers": 1}), TWO),
        "its core recomputed": (BASE, replace(TWO, config=SELECTIVE)),
        "layers that share a choice": (BASE.but(config={"dsa_indexer_topk_freq": 2}), TWO),
        "packed documents": (BASE.but(batch=1, documents="packed"), TWO),
        "context parallelism": (
            BASE.but(lengths=(20,), config={"cp_comm_type": "allgather"} | PER_TOKEN),
            replace(THREE, cp=2),
        ),
    }


@needs_te
@pytest.mark.parametrize("name", FEATURES)
def test_features(name):
    assert_matches_one_rank(*FEATURES[name])


@needs_te
@pytest.mark.parametrize("length", [12, 13])
def test_stocks_layers_stay_where_they_can(length):
    """Before 0.19, stock multiplies the indexer's gradients by the TP size."""
    case = EVEN.but(lengths=(length,), **OPTIONS)
    assert not assert_matches_one_rank(case, TWO).unaligned


@pytest.mark.skipif(has_te(), reason="It is about a machine without TE.")
def test_without_te():
    """Stock cannot build it, so the oracle is our own model, which has its parity beside TE."""
    assert_same_training(train(BASE, THREE), train(BASE, Parallel()))


@needs_te
def test_checkpoints_go_from_stock_and_back(tmp_path):
    there_and_back(BASE.but(lengths=(13, 13), steps=4), replace(THREE, ddp=SHARDED), tmp_path)


@needs_te
def test_in_fp8():
    sizes = {"dsa_indexer_n_heads": 16, "dsa_indexer_head_dim": 32}
    case = test_fp8.FP8.but(heads=5, groups=5, config=LLAMA | test_fp8.LATENT | SPARSE | sizes)
    test_fp8.assert_like_one_rank(case, THREE)


def test_a_rank_needs_a_head():
    with pytest.raises(RankFailure, match="Sparse attention on more ranks than heads"):
        train(BASE.but(heads=2, groups=2), THREE)
