"""The least that each Megatron version must pass: its patches, and a few training runs."""

from importlib.util import find_spec

import pytest

from mindspeed_tp.errors import PatchError
from mindspeed_tp_patches.engine import registry, versions
from mindspeed_tp_patches.installation import applied_patches
from tests_extend.harness.cases import EVEN, LLAMA, MOE, Case, Parallel
from tests_extend.harness.training import assert_matches_one_rank, assert_same_training, train

pytestmark = [pytest.mark.parity, pytest.mark.brief]


def test_it_counts_as_tested():
    assert versions.megatron_version().public in versions.TESTED_VERSIONS


def test_it_has_a_place_for_every_patch():
    if find_spec("megatron.training"):
        import megatron.training  # noqa: F401
    lacking = {each.part or each.kind for each in registry.skipped}
    # The guards that it has no place for are those of features that it does not have.
    assert lacking == ({"MoE", "guards"} if versions.LACKS_TARGETS_FOR_EXPERTS.hold() else set())
    assert {each.kind for each in applied_patches()} >= {"entry", "guards", "shards"}


@pytest.mark.parametrize(("heads", "groups"), [(9, 3), (4, 1)])
def test_it_trains_as_one_rank(heads, groups):
    case = Case(heads=heads, groups=groups, config=LLAMA)
    assert assert_matches_one_rank(case, Parallel(2, sequence=True)).unaligned


def test_the_norm_counts_every_ranks_sinks():
    case = EVEN.but(
        config={"softmax_type": "learnable"}, frozen="softmax_offset", named_weights=True
    )
    assert not assert_matches_one_rank(case, Parallel(2)).unaligned


@pytest.mark.parametrize(
    "parallel", [Parallel(2, pp=2, sequence=True), Parallel(dp=2)], ids=["tp and pp", "dp"]
)
def test_the_routers_losses_and_their_log(parallel):
    """The last stage has no experts."""
    config = {"moe_ffn_hidden_size": 20, "moe_layer_freq": [1, 0], "calculate_per_token_loss": True}
    config["gated_linear_unit"] = False  # 0.15 does not mark the stride that the harness reads.
    case = EVEN.but(lengths=(12, 12), steps=1, named_weights=True, config=MOE | config)
    runs = (train(case, each, log=True) for each in (parallel, Parallel(stock=True)))
    assert_same_training(*runs)


def test_an_older_one_is_told_how_to_upgrade(monkeypatch):
    monkeypatch.setattr("megatron.core.__version__", "0.12.1")
    monkeypatch.setattr(versions, "_holds", versions._holds.__wrapped__)
    with pytest.raises(PatchError, match=r"^[^\n]*not 0\.12\.1: run `pip install[^\n]*$"):
        versions.require_recent()
