"""Mamba2 against stock on one rank, whose kernels' stand-ins go token by token."""

from contextlib import nullcontext
from dataclasses import replace
from importlib.util import find_spec
from unittest import mock

import pytest

from mindspeed_tp.backends.libraries import has_te
from mindspeed_tp.layers.state import decision_of
from mindspeed_tp.local_ranks.pool import RankFailure
from mindspeed_tp_patches.engine.versions import Releases
from tests_extend.commons import use_parallel
from tests_extend.harness import hybrids
from tests_extend.harness.cases import BF16, EVEN, FULL_RECOMPUTE, LLAMA, MOE, Case, Parallel
from tests_extend.harness.models import make_config, make_model
from tests_extend.harness.ranks import run_on
from tests_extend.harness.training import (
    aimed,
    assert_matches_one_rank,
    assert_same_training,
    oracle,
    train,
)
from tests_extend.harness.user_programs import Program
from tests_extend.system_tests.te import test_cuda_graphs, test_fp8
from tests_extend.system_tests.te.test_checkpoints import there_and_back
from tests_extend.system_tests.test_checkpoints import (
    PER_RANK,
    RESHARDABLE,
    SHARDED,
    stop_and_resume,
)

pytestmark = [pytest.mark.parity, pytest.mark.te, pytest.mark.by_version]
pytestmark += [pytest.mark.skipif(not find_spec("triton"), reason="MambaModel imports Triton.")]
needs_te = pytest.mark.skipif(not has_te(), reason="Stock's hybrids need Transformer Engine.")
TWO, FOUR = Parallel(2, sequence=True), Parallel(4, sequence=True)
FORCED = {"MINDSPEED_TP_FORCE": "1"}


def hybrid(groups=3, heads=9, pattern="M*M-", case=Case(), size=8):  # noqa: B008
    sizes = {"mamba_num_groups": groups, "mamba_num_heads": heads}
    sizes |= {"mamba_head_dim": size, "mamba_state_dim": size // 2 if size == 8 else size}
    layers, model = len(pattern.partition("/")[0]), {"pattern": pattern}
    options = {"te_spec": True, "named_weights": True, "steps": 2, "layers": layers}
    return case.but(kind=hybrids.mamba, config=LLAMA | sizes, model=model, **options)


@needs_te
@pytest.mark.parametrize("sequence", [False, True])
@pytest.mark.parametrize(("groups", "heads", "tp"), [(3, 9, 1), (8, 16, 6), (1, 4, 3), (2, 4, 2)])
def test_any_groups_on_any_ranks(groups, heads, tp, sequence):
    assert_matches_one_rank(hybrid(groups, heads), Parallel(tp, sequence=sequence and tp > 1))


GDN = {name: size for name, size in hybrids.GDN.items() if name.endswith(("_dim", "_heads"))}
EXPERTS = MOE | {"moe_grouped_gemm": True, "moe_shared_expert_intermediate_size": 23}
FEATURES = {
    "several chunks": (hybrid().but(lengths=(131,), batch=1, steps=1), TWO),
    "fewer tokens than ranks": (hybrid().but(lengths=(3, 1)), FOUR),
    "the kernels one by one": (hybrid(), replace(TWO, kernels=True)),
    "the fused kernel": (hybrid(2, 4), replace(TWO, kernels=True)),
    "only Mamba": (hybrid(pattern="MM"), TWO),
    "as Nemotron has it": (hybrid(pattern="ME*-").but(config=EXPERTS), TWO),
    "a pipeline": (hybrid().but(lengths=(13, 7)), replace(TWO, pp=2)),
    "context parallelism": (hybrid().but(lengths=(20,)), replace(TWO, cp=2)),
    "our own linears": (hybrid(), replace(TWO, environment=FORCED)),
}
if Releases(since="0.18").hold():
    FEATURES["Gated DeltaNet"] = hybrid(pattern="GM*-").but(config=GDN), FOUR
    FEATURES["recomputed"] = hybrid().but(config=FULL_RECOMPUTE), TWO
    FEATURES["five layers on two stages"] = (
        hybrid(pattern="M*M-M").but(lengths=(13, 7)),
        replace(TWO, pp=2),
    )
    FEATURES["an interleaved pipeline"] = (
        hybrid().but(lengths=(13, 13)),
        replace(TWO, pp=2, chunks=2),
    )
    FEATURES["MTP"] = hybrid(pattern="M*/M-").but(config={"mtp_num_layers": 1}), TWO


@needs_te
@pytest.mark.parametrize("name", FEATURES)
def test_features(name):
    assert_matches_one_rank(*FEATURES[name])


@needs_te
@pytest.mark.parametrize(
    ("case", "documents", "parallel"),
    [
        (hybrid(), "packed", TWO),
        (hybrid(2, 4), "packed", replace(TWO, kernels=True)),
        (hybrid(), "padded", replace(TWO, cp=2, kernels=True)),
    ],
    ids=["torch", "the fused kernel", "kernels with CP"],
)
def test_packed_documents_equal_the_documents_apart(case, documents, parallel):
    case = case.but(batch=1, lengths=(71,), steps=1)
    run = train(case.but(documents=documents), parallel)
    assert_same_training(run, oracle(case.but(documents="apart")))


@needs_te
@pytest.mark.parametrize("length", [12, 13])
def test_stocks_layers_stay_where_they_can(length):
    case = hybrid(2, 4, case=EVEN).but(lengths=(length,))
    assert not assert_matches_one_rank(case, replace(TWO, kernels=True)).unaligned


@pytest.mark.skipif(has_te(), reason="It is about a machine without TE.")
def test_without_te_or_kernels():
    """Stock cannot build it, so the oracle is our own model, which has its parity beside TE."""
    case = hybrid(pattern="ME*-").but(config=EXPERTS)
    assert_same_training(train(case, FOUR), train(case, Parallel()))


@needs_te
@pytest.mark.parametrize("kind", ["hook", "wrapper", "subclass"])
def test_a_users_code_on_a_norm_that_spans_ranks(kind):
    (case,) = run_on(1, aimed, hybrid().but(program=Program(kind, "decoder.layers.*.mixer.norm")))
    refusal = pytest.raises(RankFailure, match="a forward for Mamba's norm")
    with refusal if kind == "subclass" else nullcontext():
        assert_matches_one_rank(case, TWO)


RESUMED = hybrid(2, 6).but(lengths=(13, 13), steps=4)


@needs_te
@pytest.mark.parametrize("metadata", [RESHARDABLE, PER_RANK], ids=["by name", "per rank"])
def test_it_resumes_at_another_size(metadata, tmp_path):
    first, second = replace(FOUR, ddp=SHARDED), Parallel(3, ddp=SHARDED)
    stop_and_resume(RESUMED, first, second, tmp_path, metadata)


@needs_te
@pytest.mark.parametrize("environment", [{}, FORCED], ids=["TE's linears", "our own"])
def test_checkpoints_go_from_stock_and_back(environment, tmp_path):
    there_and_back(RESUMED, replace(FOUR, ddp=SHARDED, environment=environment), tmp_path)


@needs_te
def test_fp8_moves_the_rows_of_dt_to_keep_its_unit():
    case = hybrid(2, 16, "M*", case=test_fp8.FP8, size=16)
    test_fp8.assert_like_one_rank(case, Parallel(3, sequence=True))


@needs_te
def test_cuda_graphs_change_no_result():
    case = hybrid().but(config=BF16, lengths=(13, 13), steps=3)
    test_cuda_graphs.assert_graphs_change_nothing(case, ["attn", "mamba"], TWO)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (hybrid(1, 3), "Cannot split 3 heads of Mamba over 4"),
        (hybrid(3, 10), "10 heads of Mamba do not form 3 equal groups"),
        (hybrid(pattern="MK"), r"Mamba and sparse attention \('K' in the layer pattern\)"),
    ],
    ids=["too few heads", "unequal groups", "another layer"],
)
def test_refusals(case, message):
    with pytest.raises(RankFailure, match=message):
        train(case, FOUR)


@pytest.mark.skipif(Releases(since="0.17").hold(), reason="Its patterns have stages.")
def test_layers_that_this_megatron_would_drop():
    with pytest.raises(RankFailure, match="only 4 of a hybrid's 5 layers on 2 pipeline stages"):
        train(hybrid(pattern="M*M-M"), replace(TWO, pp=2))


@pytest.mark.skipif(Releases(before="0.20").hold(), reason="It has no such option.")
def test_another_order_of_tokens_is_refused():
    case = hybrid(2, 4, case=EVEN).but(config={"linear_cp_layout": "contiguous"})
    with pytest.raises(RankFailure, match="linear_cp_layout='contiguous'"):
        train(case, Parallel(cp=2))


def keeps_stocks_mixer_without_the_convolution(case):
    from megatron.core.ssm import mamba_mixer

    use_parallel()
    with hybrids.kernels(), mock.patch.object(mamba_mixer, "causal_conv1d_fn", None):
        return decision_of(make_model(case, make_config(case, 2))) is None


def test_it_needs_both_packages_for_stocks_mixer():
    assert not any(run_on(2, keeps_stocks_mixer_without_the_convolution, hybrid(2, 4, case=EVEN)))
