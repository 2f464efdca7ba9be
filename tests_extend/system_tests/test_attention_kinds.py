"""MLA, windows, sinks, gates, multi-token prediction and context parallelism, against one rank."""

import pytest
from megatron.core.transformer.transformer_config import TransformerConfig

from tests_extend.harness.cases import EVEN, FULL_RECOMPUTE, LLAMA, MLA, MOE, Case, Parallel
from tests_extend.harness.training import (
    assert_matches_one_rank,
    assert_same_training,
    oracle,
    train,
)

pytestmark = [pytest.mark.parity, pytest.mark.by_version]
either_mode = pytest.mark.parametrize("sequence", [False, True], ids=["tp", "sp"])
SINKS = {"softmax_type": "learnable"}
GATE = {"attention_output_gate": True}
MTP = {"mtp_num_layers": 2, "mtp_loss_scaling_factor": 1.0}
TIED = {"share_embeddings_and_output_weights": True}

KINDS = {
    "mla": Case(config=MLA),
    "mla with a whole query": Case(
        config=MLA | LLAMA | {"q_lora_rank": None, "qk_layernorm": False, "rope_type": "rope"}
    ),
    "mla recomputed": Case(
        config=MLA | {"recompute_granularity": "selective", "recompute_modules": ["mla_up_proj"]}
    ),
    "learned sinks": Case(config=SINKS),
    "fixed sinks and blind queries": Case(
        mask="left padding", config={"softmax_type": "off-by-one"}
    ),
    "sinks and windows": Case(config=SINKS | {"window_size": (3, 0), "window_attn_skip_freq": 2}),
    "gate": Case(config=GATE | {"qk_layernorm": True}),
    "gate on one group": Case(heads=7, groups=1, config=GATE),
    "mtp": Case(config=MTP),
    "mtp tied and recomputed": Case(model=TIED, lengths=(13, 6), config=MTP | FULL_RECOMPUTE),
}


@either_mode
@pytest.mark.parametrize("kind", KINDS)
def test_kinds(kind, sequence):
    assert assert_matches_one_rank(
        KINDS[kind], Parallel(4 if sequence else 2, sequence=sequence)
    ).unaligned


@pytest.mark.parametrize("config", [SINKS, GATE, MTP, MLA], ids=["sinks", "gate", "mtp", "mla"])
@pytest.mark.parametrize("groups", [1, 4])
def test_weights_that_divide(config, groups):
    """Stock draws each rank's sinks alike, so the weights come from their names."""
    case = EVEN.but(groups=groups, lengths=(12, 13), named_weights=True, config=config)
    assert_matches_one_rank(case, Parallel(2, sequence=True))


@pytest.mark.parametrize("option", ["mtp_use_repeated_layer", "mtp_detach_heads"])
def test_newer_options_of_mtp(option):
    if not hasattr(TransformerConfig, option):
        pytest.skip("this Megatron lacks it")
    assert_matches_one_rank(Case(config=MTP | {option: True}), Parallel(2, sequence=True))


def test_tied_mtp_in_a_pipeline():
    case = Case(lengths=(10, 7), named_weights=True, model=TIED, config=MTP)
    assert_matches_one_rank(case, Parallel(2, pp=2, sequence=True))


def test_mtp_whose_projection_alone_is_uneven():
    assert assert_matches_one_rank(EVEN.but(hidden=33, config=MTP), Parallel(2)).unaligned


@pytest.mark.parametrize("window", [(40, 0), (300, 0), (30, 9)])
def test_windows_over_several_blocks(window):
    case = Case(lengths=(701,), batch=1, layers=1, steps=1, config={"window_size": window})
    assert_matches_one_rank(case, Parallel(2, sequence=True))


@pytest.mark.parametrize("mask", ["causal", "keys only", "left padding", "random"])
@pytest.mark.parametrize("sinks", [{}, SINKS], ids=["plain", "sinks"])
def test_a_window_and_a_mask(mask, sinks):
    """Stock's window replaces the mask before 0.21, and is combined with it from then on."""
    case = Case(mask=mask, lengths=(12,), config=sinks | {"window_size": (2, 1)})
    assert_matches_one_rank(case, Parallel(2, cp=2 if sinks else 1))


@pytest.mark.parametrize("te_spec", [False, True])
def test_mla_experts_and_mtp_in_a_pipeline(te_spec):
    config = MLA | MOE | MTP | {"mtp_num_layers": 1, "moe_shared_expert_intermediate_size": 23}
    case = Case(lengths=(13, 13), named_weights=True, config=config)
    parallel = Parallel(2, pp=2, sequence=True, ep=2, expert_tp=1)
    assert_same_training(train(case.but(te_spec=te_spec), parallel), oracle(case))


# On 2 context-parallel ranks, 20 tokens are 10 each, which 3 TP ranks do not divide.
LONG = Case(lengths=(20, 8))
CONTEXTS = {
    "learned positions": LONG.but(model={"position_embedding_type": "learned_absolute"}),
    "a causal mask": LONG.but(mask="causal"),
    "a random mask": LONG.but(mask="random"),
    "sinks and windows": LONG.but(config=KINDS["sinks and windows"].config),
    "mla": LONG.but(config=MLA),
    "recomputed": LONG.but(config=FULL_RECOMPUTE | GATE),
    "experts": LONG.but(config=MOE),
    "experts per token": LONG.but(config=MOE | {"calculate_per_token_loss": True}),
    "weights that divide": EVEN.but(heads=6, groups=3, lengths=(20,)),
}


class TestContextParallelism:
    @either_mode
    @pytest.mark.parametrize(("tp", "cp"), [(2, 3), (3, 2), (1, 2)])
    def test_sizes(self, tp, cp, sequence):
        parallel = Parallel(tp, cp=cp, sequence=sequence and tp > 1)
        assert assert_matches_one_rank(Case(lengths=(10 * cp, 2 * cp)), parallel).unaligned

    @pytest.mark.parametrize("feature", CONTEXTS)
    def test_features(self, feature):
        assert_matches_one_rank(CONTEXTS[feature], Parallel(3, cp=2, sequence=True))

    def test_a_pipeline(self):
        case = Case(lengths=(20, 20), named_weights=True, heads=5, groups=1)
        assert_matches_one_rank(case, Parallel(3, cp=2, pp=2, sequence=True))

    @pytest.mark.parametrize("config", [{}, MLA, SINKS | {"window_size": (2, 1)}])
    def test_packed_documents_equal_the_documents_apart(self, config):
        case = Case(lengths=(27,), batch=1, config=config)
        run = train(case.but(documents="padded"), Parallel(2, cp=2, sequence=True))
        assert_same_training(run, oracle(case.but(documents="apart")))
