"""Scripts written for Transformer Engine and Apex, on a machine with neither."""

import pytest
import torch
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron.core.models.gpt.gpt_model import GPTModel

from mindspeed_tp.backends.libraries import has_te
from mindspeed_tp.layers.state import decision_of
from tests_extend.commons import assert_close, use_parallel
from tests_extend.harness.batches import make_batch
from tests_extend.harness.cases import EVEN, LLAMA, Case, Parallel
from tests_extend.harness.logs import logged_lines
from tests_extend.harness.models import make_config, make_model
from tests_extend.harness.training import assert_same_training, oracle, train
from tests_extend.unit_tests.common import DistributedTest

pytestmark = [
    pytest.mark.parity,
    pytest.mark.skipif(has_te(), reason="TE is installed"),
]
DEFAULTS_OF_SCRIPTS = {
    "transformer_impl": "transformer_engine",
    "apply_rope_fusion": True,
    "masked_softmax_fusion": True,
    "persist_layer_norm": True,
    "gradient_accumulation_fusion": True,
}


@pytest.mark.parametrize(
    "case", [Case(config=LLAMA | {"qk_layernorm": True}), EVEN], ids=["uneven", "even"]
)
def test_the_te_spec_gets_our_layers(case):
    run = train(case.but(te_spec=True, config=DEFAULTS_OF_SCRIPTS), Parallel(2, sequence=True))
    assert run.unaligned
    assert_same_training(run, oracle(case))


def test_stocks_layers_do_without_apex():
    run = train(EVEN.but(config=DEFAULTS_OF_SCRIPTS), Parallel(2, sequence=True))
    assert not run.unaligned
    assert_same_training(run, oracle(EVEN))


class TestFallbacks(DistributedTest):
    def test_one_line_lists_the_changes(self):
        use_parallel()
        case = Case(
            te_spec=True, config={"cross_entropy_fusion_impl": "te", "apply_rope_fusion": True}
        )
        with logged_lines() as lines:
            for _ in range(2):
                make_model(case, make_config(case, 2))
        assert len(lines) == (torch.distributed.get_rank() == 0)
        assert all("apply_rope_fusion=False" in line and "local layers" in line for line in lines)

    def test_what_our_layers_refuse_gets_stocks_local_ones(self):
        use_parallel()
        config = make_config(EVEN, 2, sequence=True, moe_token_dropping=True)
        model = GPTModel(config, get_gpt_decoder_block_spec(config, True), 96, 12).cuda()
        assert decision_of(model) is None
        assert model(**make_batch(EVEN, 0, 0)).isfinite().all()

    @pytest.mark.parametrize("normalization", ["LayerNorm", "RMSNorm"])
    def test_zero_centred_norms_are_the_usual_ones_less_one(self, normalization):
        losses = []
        for centred in (False, True):
            use_parallel()
            options = {"normalization": normalization, "layernorm_zero_centered_gamma": centred}
            model = make_model(Case(), make_config(Case(), 2, sequence=True, **options))
            norm = model.decoder.final_layernorm.weight
            assert norm.sequence_parallel
            assert norm.eq(not centred).all()
            norm.data += torch.linspace(-1, 1, len(norm)).cuda()
            losses.append(model(**make_batch(Case(), 0, 0)))
        assert_close(*losses)
