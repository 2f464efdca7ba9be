"""`qk_clip`, which stock has only with TE's attention."""

from dataclasses import replace

import pytest
import torch

from tests_extend.harness.cases import BF16, MLA, Case, Parallel
from tests_extend.harness.load_balancing import SHARE
from tests_extend.harness.training import assert_same_training, oracle, train
from tests_extend.system_tests.te import MARKS

pytestmark = MARKS


CLIP = {"qk_clip": True, "qk_clip_threshold": 0.3, "qk_clip_alpha": 0.3}
BASE = Case(te_spec=True, named_weights=True, lengths=(13, 7), config=CLIP)
FOUR = Parallel(4, sequence=True, environment=SHARE)
CASES = {
    "groups that span ranks": (BASE, FOUR),
    "more ranks than heads": (BASE.but(heads=3, groups=1), FOUR),
    "our own layers": (BASE, Parallel(2, dp=2, environment={"MINDSPEED_TP_FORCE": "1"})),
    "a window": (BASE.but(config={"window_size": (3, 0), "log_max_attention_logit": True}), FOUR),
    "documents": (BASE.but(batch=1, documents="packed"), FOUR),
    "latent attention": (BASE.but(heads=3, config=MLA | {"qk_clip_threshold": 0.01}), FOUR),
}


@pytest.mark.parametrize("name", CASES)
def test_it_clips_as_on_one_rank(name):
    case, parallel = CASES[name]
    on_one_rank = case.but(documents=case.documents and "apart")
    run, unclipped = train(case, parallel), oracle(on_one_rank.but(config={"qk_clip": False}))
    assert_same_training(run, oracle(on_one_rank))
    assert run.losses[1] != pytest.approx(unclipped.losses[1], rel=1e-4)


def test_it_clips_the_distributed_optimizers_slices():
    case = BASE.but(config=BF16, steps=2)
    plain = Parallel(2, dp=2, sequence=True)
    sharded = replace(plain, ddp={"use_distributed_optimizer": True})
    final, expected = (train(case, each).final for each in (sharded, plain))
    torch.testing.assert_close(final, expected, rtol=2**-7, atol=0)  # one rounding to bf16
