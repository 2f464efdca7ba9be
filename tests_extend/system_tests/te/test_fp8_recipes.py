"""FP8 with a scale for each block, and FP8 inside attention, against stock on one rank."""

import os
from contextlib import contextmanager

import pytest
import torch

from mindspeed_tp.backends import current_backend
from mindspeed_tp.layers.state import decision_of
from tests_extend.commons import use_parallel
from tests_extend.harness.cases import BF16, FULL_RECOMPUTE, LLAMA, MOE, Parallel
from tests_extend.harness.load_balancing import SHARE
from tests_extend.harness.models import make_config, make_model
from tests_extend.harness.ranks import run_on
from tests_extend.system_tests.te import test_fp8
from tests_extend.system_tests.te.test_fp8 import FP8, LATENT, LATER_STEP, errors, steps_of

pytestmark = test_fp8.pytestmark
ON_CPU = current_backend().device == "cpu"
RECIPES = [
    "blockwise",
    pytest.param(
        "mxfp8",
        marks=pytest.mark.skipif(
            not ON_CPU and torch.cuda.get_device_capability() < (10, 0), reason="needs Blackwell"
        ),
    ),
]
# Stock needs 32 tokens for MXFP8, and five blocks divide by no TP size here.
BLOCKS = FP8.but(heads=5, groups=1, head_size=128, hidden=128, ffn=640, batch=32, lengths=(5,))
BLOCKS = BLOCKS.but(layers=1, steps=1, config=LLAMA)
EXPERTS = MOE | {"moe_ffn_hidden_size": 512, "moe_shared_expert_intermediate_size": 384}
SIZES = dict.fromkeys(["q_lora_rank", "kv_lora_rank", "qk_head_dim", "v_head_dim"], 128)
CASES = {
    "dense": BLOCKS,
    "biases": BLOCKS.but(config={"add_bias_linear": True, "normalization": "LayerNorm"}),
    "experts": BLOCKS.but(config=EXPERTS),
    "mla": BLOCKS.but(heads=10, config=LATENT | SIZES | {"qk_pos_emb_head_dim": 64}),
    "tokens that fill no block": BLOCKS.but(batch=2, lengths=(16,)),
    "too narrow for whole blocks": BLOCKS.but(head_size=32, ffn=224),
}
# Where a value underflows in one block and not in another, later ones may round the other way. That
# was seen to move a gradient by up to 0.004 of its norm. FP8 as a whole moves it by more than 0.1.
TOLERANCE = 0.01 if ON_CPU else LATER_STEP
THREE = Parallel(3, sequence=True)


@pytest.mark.long
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_scale_for_each_block(recipe, name):
    """Scales are powers of two, so other blocks of tokens change only values that underflow."""
    case = CASES[name].but(config={"fp8_recipe": recipe})
    assert max(errors(steps_of(case, THREE), steps_of(case))) <= TOLERANCE


@pytest.mark.parametrize("recipe", RECIPES)
def test_parameters_in_blocks(recipe):
    """Weights in bf16 are quantized in each step, to the same values."""
    case = BLOCKS.but(config=BF16 | {"fp8_recipe": recipe})
    stored = steps_of(case.but(config={"fp8_param": True}), THREE)
    assert max(errors(stored, steps_of(case, THREE))) <= test_fp8.FIRST_STEP


@pytest.mark.parametrize("recipe", RECIPES)
def test_blocks_are_really_on(recipe):
    ours = steps_of(BLOCKS.but(config={"fp8_recipe": recipe}), Parallel(2))
    assert errors(ours, steps_of(BLOCKS.but(config={"fp8": None})))[0] > LATER_STEP


def ffn_sizes(recipe, heads):
    case = BLOCKS.but(heads=heads, ffn=1408, vocabulary=96, config={"fp8_recipe": recipe})
    use_parallel()
    decision = decision_of(make_model(case, make_config(case, 2)))
    return decision and sorted(decision.layout["ffn"].sizes)


@pytest.mark.parametrize(
    ("recipe", "heads", "sizes"),
    [("blockwise", 5, [640, 768]), ("mxfp8", 5, [704, 704]), ("blockwise", 4, None)],
)
def test_shards_keep_whole_blocks_unless_stock_runs_the_model(recipe, heads, sizes):
    assert run_on(2, ffn_sizes, recipe, heads) == [sizes, sizes]


class EmulatedKernel:
    """On a CPU, TE's own emulation casts wherever cuDNN's FP8 kernel would."""

    @contextmanager
    def in_this_process(self):
        os.environ["NVTE_UnfusedDPA_Emulate_FP8"] = str(int(ON_CPU))  # noqa: SIM112
        yield

    def apply_to(self, model):
        pass


ATTENTION = FP8.but(heads=5, groups=5, head_size=128, ffn=112, program=EmulatedKernel())
ATTENTION = ATTENTION.but(config={"fp8_dot_product_attention": True})


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"heads": 10, "groups": 2},
        {"config": {"fp8_multi_head_attention": True} | FULL_RECOMPUTE},
    ],
    ids=["MHA", "groups span ranks", "recomputed"],
)
def test_attention(changes):
    case = ATTENTION.but(**changes)
    ours = test_fp8.assert_like_one_rank(case, THREE)
    assert any("core_attention" in name for name in ours[0].scales)


def kernels_in_fp8(case, parallel):
    from transformer_engine_torch import cudnn_graphs

    cudnn_graphs.clear()
    test_fp8.steps_on_rank(case, parallel)
    return {graph[-1] for graph in cudnn_graphs}


@pytest.mark.skipif(not ON_CPU, reason="It reads the stand-in's record.")
@pytest.mark.parametrize(
    ("changes", "in_fp8"),
    [
        ({}, True),
        ({"config": {"window_size": (2, 0)} | FULL_RECOMPUTE}, False),
        ({"documents": "packed", "batch": 1, "lengths": (16,)}, False),
    ],
    ids=["causal", "window", "packed"],
)
def test_cudnn_gets_fp8_where_it_has_a_kernel(changes, in_fp8):
    case = ATTENTION.but(heads=10, groups=2, program=None, config=BF16).but(**changes)
    parallel = Parallel(3, sequence=True, environment=SHARE)
    assert run_on(3, kernels_in_fp8, case, parallel) == [{in_fp8}] * 3
