"""Whole training runs against stock Megatron on one rank, from the same seed."""

import pytest
import torch.nn.functional as F

from mindspeed_tp.collectives.strategies import STRATEGIES
from tests_extend.harness.cases import EVEN, FULL_RECOMPUTE, LLAMA, Case, Parallel
from tests_extend.harness.training import (
    assert_matches_one_rank,
    assert_same_training,
    oracle,
    train,
)

pytestmark = pytest.mark.parity
either_mode = pytest.mark.parametrize("sequence", [False, True], ids=["tp", "sp"])
FORCED = {"MINDSPEED_TP_FORCE": "1"}


@pytest.mark.brief
@either_mode
@pytest.mark.parametrize(
    ("heads", "groups", "tp", "style"),
    [
        (9, 3, 2, LLAMA),
        (28, 4, 8, LLAMA),
        (25, 25, 3, {}),
        (7, 1, 4, {}),
        (12, 2, 8, {}),
        (3, 3, 3, LLAMA),
        (14, 2, 3, {}),
        (10, 5, 4, LLAMA),
    ],
)
def test_head_layouts(heads, groups, tp, style, sequence):
    case = Case(heads=heads, groups=groups, config=style)
    assert assert_matches_one_rank(case, Parallel(tp, sequence=sequence)).unaligned


@either_mode
@pytest.mark.parametrize(
    ("change", "unaligned"),
    [
        ({"lengths": (13,)}, False),
        ({"hidden": 33}, False),
        ({"heads": 10, "groups": 2}, True),
        ({"heads": 12, "groups": 3}, True),
        (
            {"heads": 4, "groups": 1, "head_size": 5, "model": {"position_embedding_type": "none"}},
            True,
        ),
        ({"ffn": 50, "config": LLAMA}, True),
        ({"vocabulary": 97}, True),
    ],
    ids=["sequence", "hidden", "heads", "groups", "qkv rows", "ffn", "vocabulary"],
)
def test_one_uneven_size(change, unaligned, sequence):
    run = assert_matches_one_rank(EVEN.but(**change), Parallel(4, sequence=sequence))
    assert run.unaligned == unaligned


@pytest.mark.parametrize(
    "case", [Case(), EVEN, EVEN.but(config=LLAMA)], ids=["uneven", "gpt", "llama"]
)
@pytest.mark.parametrize(("tp", "lengths"), [(2, (3, 1)), (4, (1, 3)), (4, (9, 10, 12, 5))])
def test_few_tokens_and_changing_lengths(case, tp, lengths):
    assert_matches_one_rank(case.but(lengths=lengths), Parallel(tp, sequence=True))


def selective(*modules):
    return {"recompute_granularity": "selective", "recompute_modules": list(modules)}


FEATURES = {
    "learned positions": {"model": {"position_embedding_type": "learned_absolute"}},
    "partial rope": {"model": {"rotary_percent": 0.5}, "config": {"rotary_interleaved": True}},
    "layers without rope": {"config": {"no_rope_freq": 2}},
    "yarn": {"model": {"position_embedding_type": "yarn"}},
    "tied": {"model": {"share_embeddings_and_output_weights": True}},
    "qk layer norm": {"config": {"qk_layernorm": True}},
    "qk rms norm": {"config": LLAMA | {"qk_layernorm": True, "add_qkv_bias": True}},
    "qk l2 norm": {"config": {"qk_l2_norm": True}},
    "gated with bias": {"config": {"gated_linear_unit": True, "activation_func": F.silu}},
    "fusions": {"config": {"bias_activation_fusion": True, "bias_dropout_fusion": True}},
    "scales": {"config": {"softmax_scale": 0.2, "apply_query_key_layer_scaling": True}},
    "residuals": {
        "config": {
            "apply_residual_connection_post_layernorm": True,
            "fp32_residual_connection": True,
        }
    },
    "deterministic": {"config": {"deterministic_mode": True}},
    "full recompute": {"config": FULL_RECOMPUTE, "lengths": (13, 10), "mask": "random"},
    "block recompute": {"config": FULL_RECOMPUTE | {"recompute_method": "block"}},
    "selective recompute": {"config": selective("core_attn", "mlp") | LLAMA, "mask": "causal"},
    "per-token loss": {"config": {"calculate_per_token_loss": True}, "lengths": (13, 4, 9)},
    "sliding window": {"config": {"window_size": (4, 0), "window_attn_skip_freq": 2}},
    "two-sided window": {"config": {"window_size": (20, 2)}, "mask": "causal"},
    "sgd": {"optimizer": {"optimizer": "sgd"}},
}


@either_mode
@pytest.mark.parametrize("feature", FEATURES)
@pytest.mark.long
def test_features(feature, sequence):
    assert_matches_one_rank(Case().but(**FEATURES[feature]), Parallel(2, sequence=sequence))


@pytest.mark.parametrize("feature", FEATURES)
@pytest.mark.long
def test_features_on_stock_layers_with_an_uneven_sequence(feature):
    case = EVEN.but(groups=1, lengths=(13,)).but(**FEATURES[feature])
    assert not assert_matches_one_rank(case, Parallel(2, sequence=True)).unaligned


@pytest.mark.parametrize(
    "mask", ["causal", "open", "keys only", "left padding", "random", "per head"]
)
def test_masks_mean_what_they_mean_in_stock(mask):
    assert_matches_one_rank(Case(mask=mask), Parallel(2, sequence=True))


@either_mode
@pytest.mark.parametrize("trained", ["output_layer", "layernorm", "embedding", "layers.1."])
@pytest.mark.long
def test_frozen_parameters(trained, sequence):
    assert_matches_one_rank(Case(frozen=trained), Parallel(2, sequence=sequence))


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_collective_strategies(strategy):
    parallel = Parallel(4, sequence=True, environment={"MINDSPEED_TP_COLLECTIVES": strategy})
    assert_matches_one_rank(Case(lengths=(9, 10, 2, 8)), parallel)


@pytest.mark.parametrize("overlap", [False, True])
def test_data_parallelism(overlap):
    parallel = Parallel(2, dp=2, sequence=True, ddp={"overlap_grad_reduce": overlap})
    assert_matches_one_rank(Case(lengths=(13,) * 4), parallel)


@pytest.mark.parametrize("tied", [False, True])
def test_weight_gradients_accumulate_in_main_grad(tied):
    case = Case(lengths=(13,) * 4, model={"share_embeddings_and_output_weights": tied})
    parallel = Parallel(2, dp=2, sequence=True, ddp={"overlap_grad_reduce": True})
    fused = train(case.but(config={"gradient_accumulation_fusion": True}), parallel)
    assert_same_training(fused, train(case, Parallel(stock=True)))


def test_recomputing_an_mlp_with_a_bias():
    # The oracle does not recompute: stock never returns from that backward pass.
    run = train(Case(config=selective("mlp")), Parallel(2, sequence=True))
    assert_same_training(run, oracle(Case()))


@pytest.mark.parametrize("case", [Case(), EVEN], ids=["uneven", "even"])
def test_loss_of_gathered_logits(case):
    # The oracle does not gather: stock counts such logits once per rank, or fails in backward.
    assert_same_training(
        train(case.but(model={"parallel_output": False}), Parallel(2)), oracle(case)
    )


def test_fused_cross_entropy_option():
    # The oracle is the plain loss: 0.16's fused one rounds its gradient to bfloat16.
    run = train(Case(config={"cross_entropy_loss_fusion": True}), Parallel(2))
    assert_same_training(run, oracle(Case()))


@pytest.mark.parametrize("tp", [1, 2, 4])
def test_forced_onto_the_unaligned_layers(tp):
    parallel = Parallel(tp, sequence=tp > 1, environment=FORCED)
    assert assert_matches_one_rank(EVEN, parallel).unaligned


@pytest.mark.parametrize(
    "case",
    [
        EVEN,
        EVEN.but(groups=2, config=LLAMA),
        EVEN.but(config={"hidden_dropout": 0.1, "attention_dropout": 0.1} | FULL_RECOMPUTE),
        EVEN.but(config={"use_cpu_initialization": False, "cross_entropy_loss_fusion": True}),
    ],
    ids=["plain", "shared groups", "dropout", "device initialisation"],
)
@either_mode
@pytest.mark.brief
def test_shapes_that_divide_are_stock_bit_for_bit(case, sequence):
    patched = train(case, Parallel(4, sequence=sequence))
    assert not patched.unaligned
    assert_same_training(patched, train(case, Parallel(4, sequence=sequence, stock=True)), 0)
