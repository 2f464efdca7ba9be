"""Checkpoints of a vocabulary that leaves a rank no row, or that a pipeline holds three times."""

import pytest

from tests_extend.harness.cases import EVEN, MLA, Parallel
from tests_extend.system_tests.test_checkpoints import (
    BUCKETS,
    GATED,
    RESHARDABLE,
    SHARDED,
    STOCK,
    TIED,
    stop_and_resume,
)

pytestmark = pytest.mark.parity
# It is cut as 8, 5, 0 on 3 ranks, and as 8, 5, 0, 0 on 4.
SMALL = GATED.but(vocabulary=13, layers=1)
TIED_SMALL = SMALL.but(model=TIED, layers=2)
PER_RANK = {"distrib_optim_sharding_type": "dp_reshardable"}


@pytest.mark.parametrize(
    ("case", "first", "second", "metadata"),
    [
        (SMALL, Parallel(4), Parallel(3), None),
        (TIED_SMALL, Parallel(3), STOCK, None),
        (SMALL, Parallel(3, dp=2, ddp=SHARDED), Parallel(3, ddp=SHARDED), PER_RANK),
        (TIED_SMALL, Parallel(3, pp=2, ddp=BUCKETS), Parallel(4, ddp=BUCKETS), RESHARDABLE),
        (TIED_SMALL, Parallel(3, pp=2, ddp=BUCKETS), Parallel(3, pp=2, ddp=BUCKETS), PER_RANK),
        # MLA's down-projection is as wide as this vocabulary, and so has its cut.
        (SMALL.but(vocabulary=13, config=MLA), Parallel(2), Parallel(3), None),
    ],
    ids=["4-3", "3-stock", "per-rank optimizer", "own bucket", "own bucket, per rank", "mla"],
)
def test_a_rank_that_holds_no_token(case, first, second, metadata, tmp_path):
    stop_and_resume(case, first, second, tmp_path, metadata)


@pytest.mark.parametrize(
    ("case", "ddp", "second"),
    [
        (GATED, {}, Parallel(3)),
        (EVEN, SHARDED, Parallel(2, pp=2, ddp=SHARDED)),
        (GATED, BUCKETS, Parallel(2, pp=2, ddp=BUCKETS)),
    ],
    ids=["our layers", "stock's layers", "overlapped"],
)
def test_tied_embeddings_with_mtp_in_a_pipeline(case, ddp, second, tmp_path):
    lengths = case.lengths[:1] * 2
    case = case.but(config={"mtp_num_layers": 1}, model=TIED, lengths=lengths, steps=4)
    first = Parallel(2, pp=2, ddp=ddp)
    stop_and_resume(case.but(named_weights=True), first, second, tmp_path, RESHARDABLE)
