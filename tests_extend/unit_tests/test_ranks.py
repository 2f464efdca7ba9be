"""The test harness itself: a failure on a rank must be seen, and must not spoil the next test."""

import os
import time

import pytest
import torch.distributed as dist

from mindspeed_tp.local_ranks.pool import RankFailure
from tests_extend.harness.ranks import run_on
from tests_extend.unit_tests.common import DistributedTest


def fail_while_the_other_waits():
    if dist.get_rank() == 1:
        raise KeyError("only on rank one")
    dist.barrier()


def test_ranks_live_across_jobs():
    assert run_on(2, os.getpid) == run_on(2, os.getpid)


def test_a_failure_shows_the_ranks_traceback():
    with pytest.raises(RankFailure, match=r"(?s)rank 1 failed.*only on rank one.*rank 0 did not"):
        run_on(2, fail_while_the_other_waits)
    assert run_on(2, dist.get_world_size) == [2, 2]


def oversleep():
    time.sleep(60)


def test_a_hang_shows_where():
    run_on(1, os.getpid)
    with pytest.raises(RankFailure, match=r"(?s)did not finish.*in oversleep"):
        run_on(1, oversleep, timeout=1)


def test_a_death_is_reported():
    with pytest.raises(RankFailure, match="exit code 7"):
        run_on(1, os._exit, 7)


class TestDistributedTest(DistributedTest):
    @pytest.mark.xfail(raises=RankFailure, strict=True)
    def test_a_false_assertion_on_one_rank_fails(self):
        assert dist.get_rank() == 0
