"""Models that keep TE's layers on uneven shards."""

import pytest
from megatron.core.transformer.enums import AttnBackend

from tests_extend.harness.cases import BF16, EVEN, FULL_RECOMPUTE, LLAMA, MLA, MOE, Case, Parallel
from tests_extend.harness.training import (
    assert_matches_one_rank,
    assert_same_training,
    oracle,
    train,
)
from tests_extend.system_tests.te import MARKS

pytestmark = MARKS
TE = Case(te_spec=True, steps=2)
SP = Parallel(2, sequence=True)
EXPERTS = MOE | {"moe_shared_expert_intermediate_size": 23}
MTP = {"mtp_num_layers": 1, "mtp_loss_scaling_factor": 1.0}
SELECTIVE = {"recompute_granularity": "selective"}


def assert_kept_te(run, attention=True):
    kept = {"UnalignedTERowParallelLinear", *["UnalignedTEDotProductAttention"] * attention}
    assert kept <= run.classes
    assert "UnalignedRowParallelLinear" not in run.classes


@pytest.mark.parametrize(
    "config", [{}, EXPERTS, LLAMA | {"qk_layernorm": True}], ids=["dense", "MoE", "QK norm"]
)
@pytest.mark.parametrize(("heads", "groups", "tp"), [(9, 3, 2), (7, 1, 4), (28, 4, 8)])
def test_shapes(heads, groups, tp, config):
    case = TE.but(heads=heads, groups=groups, config=config)
    assert_kept_te(assert_matches_one_rank(case, Parallel(tp, sequence=True)))


FEATURES = {
    "mla": TE.but(config=MLA),
    "mla with no compressed query": TE.but(config=MLA | {"q_lora_rank": None}),
    "mtp": TE.but(config=MTP),
    "mla, experts and mtp": TE.but(config=MLA | EXPERTS | MTP | {"moe_layer_freq": [0, 1]}),
    "bert": TE.but(kind="bert"),
    "t5": TE.but(kind="t5", groups=9),
    "sequential experts": TE.but(config=EXPERTS | {"moe_grouped_gemm": False}),
    "overlapped shared experts": TE.but(config=EXPERTS | {"moe_shared_expert_overlap": True}),
    "full recomputation": TE.but(lengths=(13, 6), config=FULL_RECOMPUTE),
    "selective recomputation": TE.but(
        config=MOE
        | SELECTIVE
        | {"moe_grouped_gemm": True, "recompute_modules": ["core_attn", "moe_act"]}
    ),
    "fused rope": TE.but(config={"apply_rope_fusion": True}),
    "zero-centred norms": TE.but(config={"layernorm_zero_centered_gamma": True}),
    "window": TE.but(config={"window_size": (3, 0), "window_attn_skip_freq": 2}),
    "two-sided window": TE.but(mask_type="no_mask", config={"window_size": (2, 1)}),
    "sinks": TE.but(config={"softmax_type": "learnable"}),
    "sinks under a mask": TE.but(mask="square", config={"softmax_type": "learnable"}),
    "output gate": TE.but(config={"attention_output_gate": True}),
    "documents' mask": TE.but(mask="square"),
    "frozen": TE.but(frozen="layernorm"),
}


@pytest.mark.parametrize("name", FEATURES)
def test_features(name):
    assert_kept_te(assert_matches_one_rank(FEATURES[name], SP))


@pytest.mark.parametrize("config", [{"softmax_type": "learnable"}, MLA], ids=["sinks", "MLA"])
def test_what_flash_attention_lacks_goes_to_torch(config):
    run = train(TE.but(config=config | BF16 | {"attention_backend": AttnBackend.flash}), SP)
    assert_kept_te(run, attention=False)
    assert run.losses == pytest.approx(oracle(TE.but(config=config)).losses, rel=2e-2)


def test_fused_weight_gradients():
    """Stock's output layer would need Apex for them."""
    case = TE.but(lengths=(13, 6), config=EXPERTS)
    run = train(case.but(config={"gradient_accumulation_fusion": True}), SP)
    assert_same_training(run, oracle(case))


@pytest.mark.parametrize("name", ["mla", "mtp", "t5", "window"])
def test_without_sequence_parallelism(name):
    assert_kept_te(assert_matches_one_rank(FEATURES[name], Parallel(2)))


@pytest.mark.parametrize(
    "parallel",
    [
        Parallel(2, dp=2, ep=2, sequence=True, ddp={"use_distributed_optimizer": True}),
        Parallel(2, expert_tp=1, sequence=True),
        Parallel(2, expert_tp=1, ep=2, sequence=True),
        Parallel(2, pp=2, sequence=True),
    ],
    ids=["ep", "whole experts", "whole experts with ep", "pipeline"],
)
def test_grouped_experts_on_other_groups(parallel):
    case = TE.but(lengths=(13, 13), named_weights=True, config=MOE)
    if parallel.expert_tp:
        case = case.but(config={"add_bias_linear": True})
    run = assert_matches_one_rank(case, parallel)
    assert "UnalignedTEColumnParallelGroupedLinear" in run.classes


@pytest.mark.parametrize("config", [{}, MOE, MLA | MTP], ids=["dense", "MoE", "MLA"])
def test_a_rank_with_no_token(config):
    case = TE.but(lengths=(3, 9), config=config)
    assert_kept_te(assert_matches_one_rank(case, Parallel(4, sequence=True)))


@pytest.mark.parametrize("config", [{}, MLA], ids=["GQA", "MLA"])
@pytest.mark.parametrize("documents", ["packed", "padded"])
def test_packed(documents, config):
    case = TE.but(batch=1, config=config)
    run = train(case.but(documents=documents), SP)
    assert_same_training(run, oracle(case.but(documents="apart")))


@pytest.mark.parametrize("mask", [None, "square"])
def test_context_parallelism_takes_torchs_attention(mask):
    run = assert_matches_one_rank(
        TE.but(lengths=(12,), mask=mask), Parallel(2, cp=2, sequence=True)
    )
    assert_kept_te(run, attention=False)


DIVIDING_MLA = MLA | {"q_lora_rank": 12, "kv_lora_rank": 8}


@pytest.mark.parametrize(
    ("config", "parallel"),
    [
        ({}, Parallel(4, sequence=True)),
        (MOE | {"moe_ffn_hidden_size": 24}, Parallel(2, expert_tp=1, sequence=True)),
        (DIVIDING_MLA | MTP, SP),
        (DIVIDING_MLA, Parallel(2)),
    ],
    ids=["dense", "MoE", "MLA", "MLA's rotary key"],
)
def test_a_shape_that_divides_keeps_stocks_classes_at_any_length(config, parallel):
    case = EVEN.but(te_spec=True, steps=2, lengths=(13, 12, 3), config=config)
    run = assert_matches_one_rank(case, parallel)
    assert not run.unaligned
    assert "TERowParallelLinear" in run.classes


@pytest.mark.parametrize("name", ["mla, experts and mtp", "sinks", "t5"])
def test_forcing_gives_our_own_layers(name):
    forced = Parallel(2, sequence=True, environment={"MINDSPEED_TP_FORCE": "1"})
    run = assert_matches_one_rank(FEATURES[name], forced)
    assert not [name for name in run.classes if "TE" in name and name != "TEGroupedMLP"]
