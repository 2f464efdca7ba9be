"""The memory that `plan --devices` predicts, beside the peak of live tensors in a real job."""

import pytest

from benchmarks import plan_memory
from mindspeed_tp.backends import current_backend
from tests_extend.harness.forked_ranks import run_forked
from tests_extend.harness.launch_scripts import needs_training

pytestmark = [needs_training, pytest.mark.training, pytest.mark.long]
pytestmark += [pytest.mark.skipif(not current_backend().is_host, reason="It forks its ranks.")]


@pytest.mark.parametrize("job", ["dense", "experts, recomputed", "a pipeline"])
def test_it_is_within_a_tenth(job):
    devices, flags = plan_memory.JOBS[job]
    words = f"{plan_memory.RUN} {plan_memory.with_model(flags)}".split()
    peak = plan_memory.peak_in(run_forked(devices, [plan_memory.SCRIPT, *words]))
    assert plan_memory.predicted(devices, flags) == pytest.approx(peak, rel=0.1)
