"""Vision towers, LLaVA and a user's own model against stock Megatron on one rank."""

import pytest

from mindspeed_tp.backends.libraries import has_te
from tests_extend.harness.cases import EVEN, Case, Parallel
from tests_extend.harness.training import assert_matches_one_rank

pytestmark = [pytest.mark.parity, pytest.mark.by_version]
needs_te = pytest.mark.skipif(not has_te(), reason="needs Transformer Engine")
either_spec = pytest.mark.parametrize(
    "te_spec", [False, pytest.param(True, marks=[pytest.mark.te, needs_te])]
)


@either_spec
@pytest.mark.parametrize(("heads", "ranks"), [(16, 3), (12, 8)])
def test_clip(heads, ranks, te_spec):
    case = Case(kind="clip", heads=heads, groups=heads, te_spec=te_spec)
    assert assert_matches_one_rank(case, Parallel(ranks)).unaligned


@either_spec
@pytest.mark.parametrize("language", [Case(), EVEN], ids=["uneven", "only the tower"])
def test_llava(language, te_spec):
    case = language.but(kind="llava", te_spec=te_spec, lengths=(12, 7))
    # Stock's LLaVA allows sequence parallelism only with TE's attention.
    assert assert_matches_one_rank(case, Parallel(2, sequence=te_spec)).unaligned


@pytest.mark.parametrize("sizes", [Case(), EVEN], ids=["uneven", "only the sequence"])
def test_a_model_of_ones_own(sizes):
    assert_matches_one_rank(sizes.but(kind="own", lengths=(13, 6)), Parallel(2, sequence=True))


def test_multimodal_rope():
    case = Case(config={"mrope_section": [2, 1, 1]}, model={"position_embedding_type": "mrope"})
    assert_matches_one_rank(case, Parallel(2, sequence=True))
