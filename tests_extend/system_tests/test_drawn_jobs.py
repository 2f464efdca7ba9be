"""Each drawn job equals one rank, or is refused before its first update. `make fuzz` draws more."""

import math
import os
import traceback
from collections import Counter
from itertools import count, islice
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
from megatron.core import parallel_state

from mindspeed_tp import UnsupportedError
from mindspeed_tp.backends.libraries import has_te
from mindspeed_tp.local_ranks.pool import RankFailure
from tests_extend.harness import shards
from tests_extend.harness.cases import Case, Parallel
from tests_extend.harness.causality import assert_causal, is_causal
from tests_extend.harness.draws import Job, allowed_refusals, draw, limit_of_stock
from tests_extend.harness.ranks import run_on
from tests_extend.harness.rounding import assert_each_close
from tests_extend.harness.te_attention import refuses_mask
from tests_extend.harness.training import (
    Trainer,
    aimed,
    assert_same_training,
    gathered,
    reruns_of,
    set_up,
    train_on_rank,
)

pytestmark = [pytest.mark.parity, pytest.mark.te]
DRAWS, SEED = (int(os.environ.get(name) or usual) for name, usual in (("DRAWS", 12), ("SEED", 0)))


def kinds_of(case, parallel, resumed):
    """What a few draws of all jobs could miss."""
    shares, tp = parallel.environment.get("MINDSPEED_TP_SHARE") == "1", parallel.tp
    return {
        "lending": shares and case.heads > tp and case.heads % tp,
        "more ranks than heads": shares and case.heads < tp,
        "uneven experts": case.config.get("num_moe_experts", 0) % parallel.ep,
        "routing by rank": case.routed_on,
        "padded packs": case.packs,
        "rank x width": case.own_loss and case.vocabulary % tp,
        "a rank with no vocabulary": case.vocabulary % tp and case.vocabulary <= 8 * (tp - 1),
        "resumed": resumed,
        "weights": "MINDSPEED_TP_WEIGHTS" in parallel.environment,
        "Gated DeltaNet": "linear_num_key_heads" in case.config,
    } | {  # Stock builds these only beside TE.
        kind: field in case.config
        for kind, field in (("Mamba", "mamba_num_heads"), ("sparse", "dsa_indexer_topk"))
        if has_te()
    }


def for_the_oracle(case):
    """The same model and data, in a form that stock runs."""
    # A program around the whole model changes its result, which is then the logits or the loss.
    is_around_the_model = case.program and case.program.target == ""
    return case.but(
        documents="apart" if case.packs else None,
        own_loss=case.own_loss if is_around_the_model else None,
        mask=None if refuses_mask(case) else case.mask,
        config={} if has_te() else {"moe_grouped_gemm": False},
    )


def stock_run(case):
    """The case with its program aimed, and the oracle's run; or the limit that stock has met."""
    try:
        case = case.but(program=aimed(for_the_oracle(case)).program)
        run = train_on_rank(for_the_oracle(case), Parallel(stock=True), log=not case.packs)
        numbers = *run.losses, *run.gradient_norms, *(run.logged or {}).values()
        assert not math.isnan(sum(numbers)), "The oracle's result is not a number."
        return case, run
    except Exception as error:
        if limit := limit_of_stock(case, error):
            return limit
        raise


def metadata():
    replicas = parallel_state.get_data_parallel_group(with_context_parallel=True)
    as_in_training = {"chained_optim_avoid_prefix": True, "dp_cp_group": replicas}
    return as_in_training | {"distrib_optim_sharding_type": "fully_reshardable"}


def run_or_refusal(case, parallel, folder):
    updates, update = [], Trainer.update
    save = folder and (lambda trainer: trainer.save(folder, metadata()))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Trainer, "update", lambda self: updates.append(self) or update(self))
        try:
            return train_on_rank(case, parallel, log=not case.packs, save=save)
        except Exception as error:
            if updates or not isinstance(error, UnsupportedError):
                raise
            return str(error)


def second_step(case, parallel, folder):
    with set_up(case, parallel):
        # It starts from other weights than were saved.
        trainer = Trainer(case.but(named_weights=False), parallel, seed=7)
        trainer.load(folder, metadata())
        return (trainer.backward(1), trainer.update()), trainer.snapshot()


def assert_resumes(case, parallel, folder, expected, reruns):
    results = run_on(parallel.world_size, second_step, case, parallel, folder)
    numbers = expected.losses[1], expected.gradient_norms[1]
    assert results[0][0] == pytest.approx(numbers, rel=2e-5)
    final = shards.assemble([snapshot for _, snapshot in results])
    assert_each_close(final, expected.final, lambda seed: reruns(seed).final, label="resumed")


def check(job):
    """Returns the words that the draw is counted under."""
    (stock,) = run_on(1, stock_run, job.case)
    if isinstance(stock, str):
        return [f"stock cannot run {stock}"]
    (_, parallel, resumed), (case, expected) = job, stock
    expected, reruns = gathered([expected]), reruns_of(for_the_oracle(case))
    with TemporaryDirectory() as name:
        folder = resumed and Path(name)
        runs = run_on(parallel.world_size, run_or_refusal, case, parallel, folder)
        if any(isinstance(run, str) for run in runs):
            for run in runs:
                assert any(words in run for words in allowed_refusals(case, parallel)), run
            return ["refused"]
        assert not refuses_mask(case), "The mask was not refused."
        assert_same_training(gathered(runs), expected, reruns=reruns)
        if resumed:
            assert_resumes(case, resumed, folder, expected, reruns)
    outcomes = ["compared", f"with {case.program.kind if case.program else 'no program'}"]
    outcomes += [kind for kind, has_it in kinds_of(*job).items() if has_it]
    outcomes += [*parallel.config, *case.config.keys() & {"qk_clip"}]
    outcomes += [case.optimizer["optimizer"]] if case.optimizer else []
    if is_causal(case) and not (case.packs or case.routed_on):  # Those routers see later tokens.
        assert_causal(case, parallel)
        outcomes.append("shown to be causal")
    return outcomes


def outcomes_of(numbers):
    """Runs all these draws, and then fails if any did."""
    counts, failed = Counter(), []
    for number in numbers:
        try:
            counts.update(check(draw(number)))
        except Exception:
            failed.append(number)
            print(f"SEED={number} DRAWS=1 repeats {draw(number)}\n{traceback.format_exc()}")
    print(dict(counts))
    assert not failed, f"These draws failed: {failed}"
    return counts


def test_a_job_equals_one_rank_or_is_refused():
    counts = outcomes_of(range(SEED, SEED + DRAWS))
    assert counts["compared"] >= 2 * DRAWS // 3, counts


@pytest.mark.long
@pytest.mark.parametrize("kind", kinds_of(Case(), Parallel(), None))
def test_jobs_of_one_kind(kind):
    """It goes on to later draws until one of that kind has been compared."""
    later = (number for number in count(SEED + DRAWS) if kinds_of(*draw(number))[kind])
    assert any(outcomes_of([number])[kind] for number in islice(later, 5))


def test_an_unknown_error_of_the_oracle_fails_the_draw():
    with pytest.raises(RankFailure, match="no_such_option"):
        check(Job(Case(config={"no_such_option": True}), Parallel(2), None))
