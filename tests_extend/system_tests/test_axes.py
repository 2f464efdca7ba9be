"""An option is refused only for the axes that it needs equal. Those keep stock's layers."""

import pytest
import torch
from megatron.core import parallel_state
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.tensor_parallel import scatter_to_sequence_parallel_region
from megatron.core.transformer.transformer_block import TransformerBlock

from mindspeed_tp import UnsupportedError, sharding
from mindspeed_tp.layers.parameters import spec_of
from mindspeed_tp.layers.sharded import ShardedLayer
from tests_extend.commons import use_parallel
from tests_extend.harness.batches import make_batch
from tests_extend.harness.cases import BF16, EVEN, FULL_RECOMPUTE, LLAMA, MLA, MOE, Case, Parallel
from tests_extend.harness.direct import model_and_batch
from tests_extend.harness.models import make_config, make_model
from tests_extend.harness.training import Trainer, assert_matches_one_rank
from tests_extend.system_tests.test_checkpoints import SHARDED, TIED, stop_and_resume
from tests_extend.unit_tests.common import DistributedTest

pytestmark = [pytest.mark.parity, pytest.mark.by_version]

ODD_VOCABULARY = EVEN.but(vocabulary=97)
ODD_HEADS = EVEN.but(heads=9, groups=3)
SPREAD = FULL_RECOMPUTE | {"distribute_saved_activations": True}
# Megatron never reads this field, which is refused with the experts' other special kernels.
STOCK_EXPERTS = MOE | {"moe_ffn_hidden_size": 20, "moe_token_dropping": True}

CHUNKS = {"mlp_chunks_for_prefill": 2}
MIXED = {
    "vocabulary": ODD_VOCABULARY.but(config=SPREAD),
    "vocabulary, BERT": ODD_VOCABULARY.but(config=CHUNKS, kind="bert"),
}
MIXED_WITH_SEQUENCE_PARALLELISM = {
    "vocabulary, TE's spec": ODD_VOCABULARY.but(config=CHUNKS, te_spec=True),
    "vocabulary, tied, MTP": ODD_VOCABULARY.but(config=CHUNKS | {"mtp_num_layers": 1}, model=TIED),
    "vocabulary, experts": ODD_VOCABULARY.but(config=STOCK_EXPERTS),
    "heads and FFN": ODD_HEADS.but(ffn=49, config=STOCK_EXPERTS | {"moe_layer_freq": 2}),
    "latent heads": ODD_HEADS.but(config=STOCK_EXPERTS | MLA),
    "ffn": EVEN.but(ffn=49, config={"test_mode": True}),
}


@pytest.mark.parametrize("name", MIXED | MIXED_WITH_SEQUENCE_PARALLELISM)
def test_an_option_runs_beside_an_uneven_axis_that_it_does_not_need(name):
    case = (MIXED | MIXED_WITH_SEQUENCE_PARALLELISM)[name]
    assert assert_matches_one_rank(case, Parallel(2, sequence=name not in MIXED)).unaligned


def test_such_a_model_resumes_at_another_size(tmp_path):
    case = ODD_VOCABULARY.but(config=SPREAD | LLAMA, lengths=(12, 12), steps=4, named_weights=True)
    stop_and_resume(case, Parallel(2, dp=2, ddp=SHARDED), Parallel(4, ddp=SHARDED), tmp_path)


def unaligned_layers(case):
    model = model_and_batch(case)[0]
    names = (name for name, part in model.named_modules() if isinstance(part, ShardedLayer))
    return {name.rpartition(".")[2] for name in names}


class TestAxes(DistributedTest):
    world_size = 2

    def test_only_the_axes_that_an_option_needs_keep_stocks_layers(self):
        ends, attention = {"word_embeddings", "output_layer"}, {"linear_qkv", "linear_proj"}
        assert unaligned_layers(ODD_VOCABULARY) == ends | attention | {"linear_fc1", "linear_fc2"}
        assert unaligned_layers(ODD_VOCABULARY.but(config=CHUNKS)) == ends
        assert unaligned_layers(ODD_HEADS.but(config=STOCK_EXPERTS)) == ends | attention

    def test_a_refusal_names_only_the_sizes_that_the_option_needs(self):
        use_parallel()
        case = Case(config=STOCK_EXPERTS | {"moe_ffn_hidden_size": 19})
        with pytest.raises(
            UnsupportedError, match=r"moe_token_dropping.*\(expert width 19 on 2 ranks\)"
        ):
            make_model(case, make_config(case, 2))

    def test_an_uneven_sequence_is_still_refused_when_it_comes(self):
        use_parallel()
        case = ODD_HEADS.but(config=STOCK_EXPERTS, lengths=(13,))
        model = make_model(case, make_config(case, 2, sequence=True))
        with pytest.raises(UnsupportedError, match=r"moe_token_dropping.*a sequence of 13"):
            model(**make_batch(case, 0, 0))

    def test_so_it_is_in_a_block_outside_any_model(self):
        use_parallel()
        config = make_config(ODD_HEADS.but(config=STOCK_EXPERTS), 2, sequence=True)
        block = TransformerBlock(
            config, get_gpt_layer_local_spec(4, normalization="RMSNorm")
        ).cuda()
        rows = scatter_to_sequence_parallel_region(torch.randn(13, 2, 32).cuda())
        with pytest.raises(UnsupportedError, match=r"moe_token_dropping.*a sequence of 13"):
            block(rows, attention_mask=None)

    def test_a_linear_that_kept_stocks_layer_takes_an_adapter(self):
        model, _ = model_and_batch(ODD_VOCABULARY.but(config=CHUNKS))
        base = model.decoder.layers[0].mlp.linear_fc1
        adapter = sharding.linear_like(base, input_size=3)
        assert sharding.rows(adapter.weight) == sharding.rows(base.weight)

    def test_a_spec_reaches_the_optimizers_float32_copies(self):
        trainer = Trainer(Case(config=LLAMA | BF16), Parallel(2))
        for parameter in trainer.chunks[0].parameters():
            main = parameter.main_param
            assert (main.dtype, spec_of(main)) == (torch.float32, spec_of(parameter))
            assert torch.equal(sharding.gather(main), sharding.gather(parameter).float())

    def test_the_distributed_optimizers_slices_have_the_spec_but_are_no_shards(self):
        trainer = Trainer(Case(config=LLAMA | BF16), Parallel(2, ddp=SHARDED))
        weight = trainer.chunks[0].module.module.decoder.layers[0].mlp.linear_fc1.weight
        assert spec_of(weight.main_param).sections == {"gate": 53, "up": 53}
        assert spec_of(weight).group is parallel_state.get_tensor_model_parallel_group()
        with pytest.raises(ValueError, match="distributed optimizer's slice"):
            sharding.gather(weight.main_param)
