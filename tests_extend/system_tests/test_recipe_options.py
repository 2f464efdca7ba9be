"""Options of real recipes that depend on no uneven axis."""

from contextlib import nullcontext

import pytest
import torch

from mindspeed_tp_patches.engine.versions import Releases
from tests_extend.harness.cases import BF16, LLAMA, MOE, Case, Parallel
from tests_extend.harness.draws import mtp_ignores_the_context_split
from tests_extend.harness.training import (
    assert_matches_one_rank,
    assert_same_training,
    gradient_error,
    oracle,
    train,
)
from tests_extend.system_tests.test_expert_options import FIELDS

pytestmark = [pytest.mark.parity, pytest.mark.by_version, pytest.mark.te]
MTP = Case(config={"mtp_num_layers": 2, "mtp_loss_scaling_factor": 1.0}, lengths=(20,), steps=2)


@pytest.mark.parametrize("per_token", [False, True])
@pytest.mark.parametrize("config", [{}, MOE], ids=["dense", "experts"])
def test_multi_token_prediction_with_context_parallelism(config, per_token):
    case = MTP.but(config=config | {"calculate_per_token_loss": per_token})
    is_exact = mtp_ignores_the_context_split(case.config)
    expected = oracle(case) if is_exact else train(case, Parallel(cp=2))
    assert_same_training(train(case, Parallel(3, cp=2, sequence=True)), expected)
    assert gradient_error(expected, oracle(case)) < 0.05


MUP = {
    "use_mup": True,
    "mup_base_hidden_size": 11,
    "mup_base_head_dim": 2,
    "mup_embedding_mult": 3.0,
    "mup_output_mult": 1.7,
}


@pytest.mark.skipif("use_mup" not in FIELDS, reason="This Megatron has no muP.")
@pytest.mark.parametrize("tied", [False, True])
def test_mup(tied):
    case = Case(
        config=MUP | {"mtp_num_layers": 1}, model={"share_embeddings_and_output_weights": tied}
    )
    assert_matches_one_rank(case, Parallel(4, sequence=True))


class WatchesTheResidual:
    def in_this_process(self):
        return nullcontext()

    def apply_to(self, model):
        model.decoder.layers[-1].register_forward_hook(self.check)

    def check(self, layer, inputs, outputs):
        assert outputs[0].dtype == torch.float32


@pytest.mark.skipif(Releases(before="0.17").hold(), reason="Its layers do not keep it in float32.")
@pytest.mark.parametrize(("config", "pp"), [(LLAMA, 1), ({}, 2)], ids=["RMSNorm", "pipeline"])
@pytest.mark.parametrize("te_spec", [False, True])
def test_a_float32_residual(te_spec, config, pp):
    """With torch's norms stock cannot run it, so the yardstick is stock without it."""
    exact = Case(config=config, te_spec=te_spec, steps=1, named_weights=True)
    half = exact.but(config=BF16)
    case = half.but(config={"fp32_residual_connection": True}, program=WatchesTheResidual())
    run = train(case, Parallel(2, pp=pp, sequence=True))
    assert gradient_error(run, oracle(exact)) <= 2 * gradient_error(oracle(half), oracle(exact))
