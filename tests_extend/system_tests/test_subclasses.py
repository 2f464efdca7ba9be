"""A spec's own attention, norms and linears on uneven shards, beside themselves on one rank."""

from dataclasses import replace

import pytest

from mindspeed_tp import UnsupportedError
from mindspeed_tp.backends.libraries import has_te
from tests_extend.commons import use_parallel
from tests_extend.harness.batches import make_batch
from tests_extend.harness.cases import FULL_RECOMPUTE, LLAMA, Case, Parallel
from tests_extend.harness.models import make_config, make_model
from tests_extend.harness.own_parts import With
from tests_extend.harness.ranks import run_on
from tests_extend.harness.training import assert_matches_one_rank
from tests_extend.system_tests.te.test_checkpoints import there_and_back
from tests_extend.system_tests.test_checkpoints import SHARDED, stop_and_resume

pytestmark = [pytest.mark.parity, pytest.mark.te, pytest.mark.by_version]
BASE = Case(te_spec=has_te(), named_weights=True, steps=2, config=LLAMA | {"qk_layernorm": True})
TWO, FOUR = Parallel(2, sequence=True), Parallel(4, sequence=True)
OF_ATTENTION = ["norm", "factory", "split norm", "method", "constructor", "own rows"]


def having(part, **changes):
    return BASE.but(kind=With(part), **changes)


@pytest.mark.parametrize(
    "part", [*OF_ATTENTION, "other heads by layer", "core", "plain core", "linears"]
)
def test_each_part(part):
    assert assert_matches_one_rank(having(part), TWO).unaligned


FEATURES = {
    "no sequence parallelism": (having("all"), Parallel(2)),
    "a rank that owns no key": (having("all"), FOUR),
    "more ranks than heads": (having("all", heads=2, groups=1), Parallel(3, sequence=True)),
    "recomputed": (having("all", config=FULL_RECOMPUTE), TWO),
    "only a norm is trained": (having("all", frozen="key_scale"), TWO),
    "a sharded optimizer": (having("all", lengths=(13, 7)), replace(TWO, dp=2, ddp=SHARDED)),
    "a pipeline": (having("all", lengths=(13, 7)), replace(TWO, pp=2)),
    "our own layers": (having("all"), replace(TWO, environment={"MINDSPEED_TP_FORCE": "1"})),
    "gates": (having("method", config={"attention_output_gate": True}), TWO),
    "gates of split heads": (
        having("method", heads=2, groups=1, config={"attention_output_gate": True}),
        Parallel(3),
    ),
    "context parallelism": (having("own rows", lengths=(20,)), replace(TWO, cp=2)),
}


@pytest.mark.parametrize("name", FEATURES)
def test_features(name):
    assert_matches_one_rank(*FEATURES[name])


@pytest.mark.parametrize("part", ["all", "split norm"])
def test_resuming_at_another_size_and_in_stock(part, tmp_path):
    case = having(part, steps=4)
    stop_and_resume(case, TWO, FOUR, tmp_path / "ours")
    there_and_back(case, replace(TWO, ddp=SHARDED), tmp_path)


REFUSED = {
    "late norm": "norm that a subclass adds",
    "gate": r"custom linear.*gate=",
    "gate and method": r"custom linear.*gate=",
    "slopes": "uses the tensor-parallel rank.*CoreWithSlopes",
    "sinks": "has parameters.*CoreWithSinks",
    "split scale": r"adds a split parameter \(Scaled.scale\)",
}
REFUSED_WHEN_CALLED = {
    "late slopes": "uses the tensor-parallel rank.*CoreWithLateSlopes",
    "reads its input": "other than through linear_qkv.*ReadsItsInput",
}


def build_and_call():
    use_parallel()
    for part, message in REFUSED.items():
        with pytest.raises(UnsupportedError, match=f"{message}.* on 2 ranks"):
            make_model(having(part), make_config(BASE, 2))
    for part, message in REFUSED_WHEN_CALLED.items():
        model = make_model(having(part), make_config(BASE, 2))
        with pytest.raises(UnsupportedError, match=f"{message}.* on 2 ranks"):
            model(**make_batch(BASE, 0, 0))


def test_what_cannot_be_made_right_is_refused():
    run_on(2, build_and_call)
