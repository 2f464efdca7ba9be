"""Gated DeltaNet against stock on one rank, whose kernels' stand-ins go token by token."""

from dataclasses import replace

import pytest
from megatron.core.models.gpt.gpt_model import GPTModel
from megatron.core.ssm.gated_delta_net import GatedDeltaNet

from mindspeed_tp.backends.libraries import has_te
from mindspeed_tp.local_ranks.pool import RankFailure
from mindspeed_tp_patches.engine.versions import Releases
from tests_extend.harness.cases import EVEN, FULL_RECOMPUTE, LLAMA, MOE, Case, Parallel
from tests_extend.harness.hybrids import GDN, block_spec
from tests_extend.harness.training import (
    assert_matches_one_rank,
    assert_same_training,
    oracle,
    train,
)
from tests_extend.system_tests.te import test_fp8
from tests_extend.system_tests.te.test_checkpoints import there_and_back
from tests_extend.system_tests.test_checkpoints import (
    PER_RANK,
    RESHARDABLE,
    SHARDED,
    stop_and_resume,
)

pytestmark = [pytest.mark.parity, pytest.mark.te, pytest.mark.by_version]
needs_te = pytest.mark.skipif(not has_te(), reason="needs Transformer Engine")
HYBRID = Case(te_spec=True, named_weights=True, steps=2, config=LLAMA | GDN)


def with_heads(keys, values, case=HYBRID):
    return case.but(config={"linear_num_key_heads": keys, "linear_num_value_heads": values})


@pytest.mark.parametrize("sequence", [False, True])
@pytest.mark.parametrize(("keys", "values", "tp"), [(2, 6, 1), (3, 3, 2), (2, 6, 5), (16, 32, 7)])
def test_any_heads_on_any_ranks(keys, values, tp, sequence):
    assert_matches_one_rank(with_heads(keys, values), Parallel(tp, sequence=sequence and tp > 1))


TWO, FOUR = Parallel(2, sequence=True), Parallel(4, sequence=True)
SPANNING = with_heads(3, 9)
TIED = {"share_embeddings_and_output_weights": True}
FEATURES = {
    "several chunks": (SPANNING.but(lengths=(131,), batch=1, steps=1), TWO),
    "fewer tokens than ranks": (HYBRID.but(lengths=(3, 1)), FOUR),
    "FLA's kernels": (SPANNING, replace(TWO, kernels=True)),
    "as Qwen3.5 has it": (
        SPANNING.but(
            config=MOE
            | {"moe_grouped_gemm": has_te(), "moe_shared_expert_intermediate_size": 23}
            | {"attention_output_gate": True, "qk_layernorm": True, "mtp_num_layers": 1}
            | {"layernorm_zero_centered_gamma": has_te()}
        ),
        TWO,
    ),
    "recomputed": (SPANNING.but(config=FULL_RECOMPUTE), TWO),
    "a pipeline": (SPANNING.but(lengths=(13, 7), model=TIED), replace(TWO, pp=2)),
    "a sharded optimizer": (SPANNING.but(lengths=(13, 7)), replace(TWO, dp=2, ddp=SHARDED)),
    "context parallelism": (SPANNING.but(lengths=(20,)), replace(TWO, cp=2)),
    "fewer heads than CP ranks": (with_heads(1, 3).but(lengths=(12,)), Parallel(2, cp=2)),
    "our own linears": (SPANNING, replace(TWO, environment={"MINDSPEED_TP_FORCE": "1"})),
}
for since, part in (("0.19", "gdn_norm_out"), ("0.21", "gdn")):
    if Releases(since=since).hold():
        selective = {"recompute_granularity": "selective", "recompute_modules": [part]}
        FEATURES[f"{part} recomputed"] = SPANNING, replace(TWO, config=selective)


def skip_unless_stock_takes(parallel):
    if parallel.cp > 1 and Releases(before="0.18").hold():
        pytest.skip("This Megatron's config rejects Gated DeltaNet with context parallelism.")


@pytest.mark.parametrize("name", FEATURES)
def test_features(name):
    skip_unless_stock_takes(FEATURES[name][1])
    assert_matches_one_rank(*FEATURES[name])


@pytest.mark.parametrize(
    ("documents", "parallel"),
    [
        ("packed", TWO),
        ("packed", replace(TWO, kernels=True)),
        ("padded", replace(TWO, cp=2)),
        ("padded", replace(TWO, cp=2, kernels=True)),
    ],
    ids=["torch", "FLA", "torch with CP", "FLA with CP"],
)
def test_packed_documents_equal_the_documents_apart(documents, parallel):
    skip_unless_stock_takes(parallel)
    case = SPANNING.but(batch=1, lengths=(71,), steps=1)
    run = train(case.but(documents=documents), parallel)
    assert_same_training(run, oracle(case.but(documents="apart")))


@needs_te
@pytest.mark.parametrize(("length", "sequence"), [(12, False), (12, True), (13, True)])
def test_stocks_layers_stay_where_they_can(length, sequence):
    """Before 0.21, stock does not sum the norm's gradient without sequence parallelism."""
    case = EVEN.but(te_spec=True, named_weights=True, steps=2, config=LLAMA | GDN)
    run = assert_matches_one_rank(
        case.but(lengths=(length,)), Parallel(2, sequence=sequence, kernels=True)
    )
    assert not run.unaligned


RESUMED = HYBRID.but(lengths=(13, 13), steps=4)


@pytest.mark.parametrize("metadata", [RESHARDABLE, PER_RANK], ids=["by name", "per rank"])
def test_it_resumes_at_another_size(metadata, tmp_path):
    """On four ranks, two hold no query or key."""
    first, second = replace(FOUR, ddp=SHARDED), Parallel(3, ddp=SHARDED)
    stop_and_resume(RESUMED, first, second, tmp_path, metadata)


@needs_te
def test_checkpoints_go_from_stock_and_back(tmp_path):
    there_and_back(RESUMED, replace(FOUR, ddp=SHARDED), tmp_path)


@needs_te
def test_fp8_moves_the_scalars_rows_to_keep_its_unit():
    sizes = {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
    case = with_heads(4, 16, test_fp8.FP8.but(config=LLAMA | GDN | sizes))
    test_fp8.assert_like_one_rank(case, Parallel(3, sequence=True))


def test_a_rank_needs_a_value_head():
    with pytest.raises(RankFailure, match="Cannot split 3 value heads of Gated DeltaNet over 4"):
        train(with_heads(1, 3), FOUR)


def with_a_subclass(case, config, stock, options):
    class Own(GatedDeltaNet):
        def forward(self, *args, **options):
            return super().forward(*args, **options)

    spec = block_spec(config, True, None)
    spec.layer_specs[0].submodules.self_attention.module = Own
    return GPTModel(config, spec, case.vocabulary, max(case.lengths), **options)


@needs_te
def test_a_subclass_keeps_stocks_shards():
    case, parallel = HYBRID.but(lengths=(12,)), replace(TWO, kernels=True)
    assert_same_training(train(case.but(kind=with_a_subclass), parallel), oracle(case))
    for refused in (HYBRID, with_heads(3, 9, case)):
        with pytest.raises(RankFailure, match=r"A custom .* layer \(Own\) is not supported"):
            train(refused.but(kind=with_a_subclass), parallel)
