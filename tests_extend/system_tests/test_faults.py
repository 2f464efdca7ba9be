"""Ranks that disagree or die end the job with a message, and a long job does not grow."""

import gc
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import timedelta

import psutil
import pytest
import torch
import torch.distributed as dist
from megatron.core import parallel_state

import mindspeed_tp
from mindspeed_tp import UnsupportedError
from mindspeed_tp.backends import consensus, current_backend
from mindspeed_tp.local_ranks.pool import RankFailure, RankPool
from tests_extend.commons import initialize_model_parallel
from tests_extend.harness.cases import EVEN, FULL_RECOMPUTE, Case, Parallel
from tests_extend.harness.programs import ROOT, TORCHRUN, run
from tests_extend.harness.ranks import run_on
from tests_extend.harness.training import Trainer
from tests_extend.unit_tests.common import DistributedTest

pytestmark = pytest.mark.long


def is_odd_one_out():
    return dist.get_rank() == 2


@pytest.mark.parity
class TestDisagreement(DistributedTest):
    world_size = 4

    @pytest.mark.parametrize(
        ("change", "message"),
        [
            ({"heads": 12}, "heads is 8 on rank . and 12 on rank 2|heads is 12 on rank 2 and 8"),
            ({"vocabulary": 97}, "vocabulary is .*layers is (stock|unaligned) on rank"),
            ({"layers": 3}, "num_layers is"),
        ],
    )
    def test_on_the_shape(self, change, message):
        trainer = Trainer(EVEN.but(**change) if is_odd_one_out() else EVEN, Parallel(4))
        with pytest.raises(UnsupportedError, match=message):
            trainer.backward(0)

    def test_between_replicas(self):
        with pytest.raises(UnsupportedError, match="replicas: the number of trained parameters"):
            Trainer(Case(ffn=53 + 2 * (dist.get_rank() // 2)), Parallel(2, dp=2))

    def test_on_the_version(self):
        with pytest.MonkeyPatch.context() as patch:
            if is_odd_one_out():
                patch.setattr(mindspeed_tp, "__version__", "9.9")
            with pytest.raises(UnsupportedError, match=r"version is .*9\.9 on rank 2"):
                initialize_model_parallel(2)

    def test_on_the_tp_size(self):
        with pytest.raises(UnsupportedError, match="tensor_model_parallel_size is"):
            initialize_model_parallel(4 if is_odd_one_out() else 2)
        assert not parallel_state.is_initialized()


def test_a_rank_that_never_comes_and_a_restart_on_the_same_store():
    store = dist.HashStore()

    def compare(rank, facts=None):
        consensus.require_same("set-up", facts or {}, store, [0, 1, 2], rank)

    store.set_timeout(timedelta(seconds=0.1))
    for rank in (0, 1):  # They leave a half-finished round behind.
        with pytest.raises(UnsupportedError, match="Not all 3 ranks came"):
            compare(rank, {"old": rank})
    store.set_timeout(timedelta(seconds=20))
    with ThreadPoolExecutor() as threads:
        assert list(threads.map(compare, (2, 1, 0))) == [None] * 3


# A group on NCCL connects later, as the fake one never does, so this is where a GPU's rank stands.
ON_A_GPU = """
import sys, torch.distributed as dist
from torch.testing._internal.distributed import fake_pg
from mindspeed_tp.backends import consensus
from mindspeed_tp.backends import installation_facts
dist.init_process_group("fake", store=dist.FileStore(sys.argv[1], 2), rank=1, world_size=2)
facts = installation_facts() | {"the device": "cuda"}
consensus.require_same("set-up", facts, dist.distributed_c10d._get_default_store(), [0, 1], 1)
"""
ON_THE_CPU = """
import sys, mindspeed_tp.megatron_adaptor, torch.distributed as dist
dist.init_process_group("nccl", store=dist.FileStore(sys.argv[1], 2), rank=0, world_size=2)
"""


def test_a_rank_that_fell_back_to_the_cpu_stops_before_gloo_waits(tmp_path):
    def rank(source):
        command = sys.executable, "-c", source, tmp_path / "store"
        return run(*command, code=1, timeout=120, MINDSPEED_TP_DEVICE="cpu")

    with ThreadPoolExecutor() as threads:
        for output in threads.map(rank, (ON_THE_CPU, ON_A_GPU)):
            assert "the device is cpu on rank 0 and cuda on rank 1" in output


def train_until_a_rank_dies():
    trainer = Trainer(Case(), Parallel(3, sequence=True))
    trainer.backward(0)
    if is_odd_one_out():
        layer = trainer.chunks[0].module.decoder.layers[1]
        layer.register_forward_hook(lambda *_: os.kill(os.getpid(), signal.SIGKILL))
    trainer.backward(1)


@pytest.mark.skipif(current_backend().device != "cpu", reason="NCCL and HCCL need their timeout")
def test_a_neighbour_of_a_dead_rank_raises_by_itself():
    with closing(RankPool(3)) as pool, pytest.raises(RankFailure) as failure:
        pool.run(train_until_a_rank_dies, timeout=90)
    failure.match("rank 2 failed:\nit died with exit code -9")
    failure.match("rank [01] failed:\nTraceback")


def test_torchrun_ends_the_job_when_a_rank_dies(tmp_path):
    script = tmp_path / "dying.py"
    dying = """
import os, torch
calls = iter(range(40))
if os.environ["RANK"] == "1":
    torch.nn.modules.module.register_module_forward_hook(
        lambda *_: os.kill(os.getpid(), 9) if next(calls, None) is None else None
    )
"""
    script.write_text(dying + (ROOT / "examples/train_text.py").read_text())
    output = run(*TORCHRUN, "--nproc-per-node=2", script, script, 9999, code=1, timeout=240)
    assert "SIGKILL" in output


def memory_after(checkpoints):
    """Each step has a length that differs from the last ones', and a mask of its own."""
    case = Case(layers=1, lengths=(97,), mask="random", config=FULL_RECOMPUTE)
    trainer, readings = Trainer(case, Parallel(2, sequence=True)), []
    for step in range(1, checkpoints[-1] + 1):
        trainer.case = case.but(lengths=(1 + 37 * step % 125,))
        trainer.backward(step), trainer.update()
        if step in checkpoints:
            gc.collect()
            objects = gc.get_objects()
            tensors = sum(each.nbytes for each in objects if issubclass(type(each), torch.Tensor))
            readings.append((tensors, len(objects), psutil.Process().memory_info().rss))
            del objects
    return readings


def test_500_steps_of_changing_length_do_not_grow():
    for early, late in run_on(2, memory_after, (250, 500)):
        tensors, objects, resident = (b - a for a, b in zip(early, late, strict=True))
        assert tensors <= 0
        assert objects < 100  # One object a step would be 250.
        assert resident < 4 << 20
