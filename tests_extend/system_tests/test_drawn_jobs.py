"""Each drawn job equals one rank, or is refused before its first update. `make fuzz` draws more."""

import math
import os
from collections import Counter

import pytest
from hypothesis import HealthCheck, Phase, given, reject, seed, settings

from mindspeed_tp import UnsupportedError
from tests_extend.harness.cases import Parallel
from tests_extend.harness.causality import assert_causal, is_causal
from tests_extend.harness.draws import allowed_refusals, jobs
from tests_extend.harness.ranks import run_on
from tests_extend.harness.training import (
    Trainer,
    aimed,
    assert_same_training,
    gathered,
    reruns_of,
    train_on_rank,
)

pytestmark = [pytest.mark.parity, pytest.mark.te]
DRAWS, SEED = (int(os.environ.get(name) or usual) for name, usual in (("DRAWS", 12), ("SEED", 0)))
LENDING, TEAMS, UNEVEN_EXPERTS = "lending", "more ranks than heads", "uneven experts"


def stock_run(case):
    try:
        case = aimed(case)
        run = train_on_rank(case, Parallel(stock=True))
    except Exception:  # Stock does not take this combination even on one rank.
        return None
    # Such as predicting a second token from a sequence of one.
    return None if math.isnan(sum(run.losses + run.gradient_norms)) else (case, run)


def run_or_refusal(case, parallel):
    updates, update = [], Trainer.update
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Trainer, "update", lambda self: updates.append(self) or update(self))
        try:
            return train_on_rank(case, parallel)
        except Exception as error:
            if updates or not isinstance(error, UnsupportedError):
                raise
            return str(error)


def kinds_of(case, parallel):
    shares = parallel.environment["MINDSPEED_TP_SHARE"] == "1"
    kinds = {
        LENDING: shares and case.heads > parallel.tp and case.heads % parallel.tp,
        TEAMS: shares and case.heads < parallel.tp,
        UNEVEN_EXPERTS: case.config.get("num_moe_experts", 0) % parallel.ep,
    }
    return [kind for kind in kinds if kinds[kind]]


def check(case, parallel):
    (stock,) = run_on(1, stock_run, case)
    if stock is None:
        reject()
    case, expected = stock
    runs = run_on(parallel.world_size, run_or_refusal, case, parallel)
    if any(isinstance(run, str) for run in runs):
        for run in runs:
            assert any(words in run for words in allowed_refusals(case, parallel)), run
        return ["refused"]
    assert_same_training(gathered(runs), gathered([expected]), reruns=reruns_of(case))
    outcomes = ["compared", f"with {case.program.kind if case.program else 'no program'}"]
    outcomes += kinds_of(case, parallel)
    if is_causal(case):
        assert_causal(case, parallel)
        outcomes.append("shown to be causal")
    return outcomes


def outcomes_of(strategy, draws):
    counts = Counter()

    @seed(SEED)
    @settings(max_examples=draws, phases=[Phase.generate], suppress_health_check=list(HealthCheck))
    @given(strategy)
    def draw(job):
        counts.update(check(*job))

    draw()
    print(dict(counts))
    return counts


def test_a_job_equals_one_rank_or_is_refused():
    counts = outcomes_of(jobs(), DRAWS)
    assert counts["compared"] >= 2 * DRAWS / 3, counts


@pytest.mark.long
@pytest.mark.parametrize("kind", [LENDING, TEAMS, UNEVEN_EXPERTS])
def test_jobs_of_one_kind(kind):
    """A few draws of all jobs could miss it."""
    assert outcomes_of(jobs().filter(lambda job: kind in kinds_of(*job)), DRAWS // 6 + 1)[kind]
