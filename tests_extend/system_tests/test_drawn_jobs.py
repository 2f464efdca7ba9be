"""Each drawn job equals one rank, or is refused before its first update. `make fuzz` draws more."""

import math
import os

import pytest
from hypothesis import HealthCheck, Phase, event, given, reject, seed, settings

from mindspeed_tp import UnsupportedError
from tests_extend.cases import Parallel
from tests_extend.draws import jobs
from tests_extend.ranks import run_on
from tests_extend.training import Trainer, assert_same_training, gathered, train_on_rank

DRAWS, SEED = (int(os.environ.get(name) or usual) for name, usual in (("DRAWS", 12), ("SEED", 0)))


def stock_run(case):
    try:
        run = train_on_rank(case, Parallel(stock=True))
    except Exception:  # Stock does not take this combination even on one rank.
        return None
    # Such as predicting a second token from a sequence of one.
    return None if math.isnan(sum(run.losses + run.gradient_norms)) else run


def run_or_refusal(case, parallel):
    updates, update = [], Trainer.update
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Trainer, "update", lambda self: updates.append(self) or update(self))
        try:
            return train_on_rank(case, parallel)
        except Exception as error:
            if updates or not isinstance(error, UnsupportedError):
                raise
            return None


@pytest.mark.parity
@seed(SEED)
@settings(max_examples=DRAWS, phases=[Phase.generate], suppress_health_check=list(HealthCheck))
@given(jobs())
def test_a_job_equals_one_rank_or_is_refused(job):
    case, parallel = job
    expected = run_on(1, stock_run, case)
    if expected == [None]:
        reject()
    runs = run_on(parallel.world_size, run_or_refusal, case, parallel)
    event("refused" if runs == [None] * len(runs) else "compared")
    if any(runs):
        assert_same_training(gathered(runs), gathered(expected), noise_floor=True)
