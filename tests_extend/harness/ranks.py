"""One pool of real ranks per world size, shared by all tests."""

import atexit
import multiprocessing
import os

import pytest

from mindspeed_tp.backends import current_backend
from mindspeed_tp.collectives import history, strategies
from mindspeed_tp.local_ranks.pool import RankPool
from tests_extend.harness import config_fields, fork_server

TIMEOUT = 240  # for a hang; CI runs two suites side by side

inside_rank = False
_pools = {}


def run_on(world_size, function, *args, timeout=TIMEOUT):
    """Calls `function` on every rank of a default process group; returns the results by rank."""
    fork_server.start()
    # A pool that fails closes itself, and is not put back.
    pool = _pools.pop(world_size, None) or RankPool(world_size)
    results = pool.run(_job, function, args, timeout=timeout)
    if current_backend().device == "cpu":  # NCCL's and HCCL's watchdogs would time out.
        pool.pause()
    _pools[world_size] = pool
    for _, reason_to_skip, fields in results:
        config_fields.set_on_uneven_shards.update(fields)
        if reason_to_skip:
            pytest.skip(reason_to_skip)
    return [result for result, _, _ in results]


@atexit.register
def close_pools():
    while _pools:
        _pools.popitem()[1].close()


def _job(function, args):
    global inside_rank
    inside_rank, environment = True, dict(os.environ)
    multiprocessing.set_start_method("fork", force=True)  # for data loaders, as in a new process
    strategies.chosen.clear()  # Tests set the variable, and share their groups.
    history.histories.clear()
    (fields := config_fields.set_on_uneven_shards).clear()
    try:
        return function(*args), None, fields
    except pytest.skip.Exception as skip:
        return None, skip.msg or "skipped", ()
    finally:
        os.environ.clear()
        os.environ.update(environment)
