"""What has no parity test is refused, on every rank, with the numbers and a way out."""

from types import SimpleNamespace

import pytest
import torch
from megatron.core.distributed import DistributedDataParallelConfig, TorchFullyShardedDataParallel
from megatron.core.distributed.fsdp import mcore_fsdp_adapter
from megatron.core.models.common.language_module.language_module import LanguageModule
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.models.gpt.gpt_model import GPTModel
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer, muon
from megatron.core.resharding import refit

from mindspeed_tp import UnsupportedError
from mindspeed_tp.backends.libraries import has_te
from mindspeed_tp.layers.sharded import config_with
from mindspeed_tp.layout.refusals import REFUSED, refused_settings
from mindspeed_tp_patches.policy.decisions import decision_for
from tests_extend.commons import use_parallel
from tests_extend.harness.batches import make_batch
from tests_extend.harness.cases import EVEN, MOE, Case
from tests_extend.harness.models import make_config, make_model
from tests_extend.unit_tests.common import DistributedTest

pytestmark = [pytest.mark.parity, pytest.mark.by_version]


def refused(pattern):
    return pytest.raises(UnsupportedError, match=pattern)


def model_of(case, sequence=False, **changes):
    use_parallel()
    return make_model(case, make_config(case, 2, sequence, **changes))


class OwnLinear(torch.nn.Linear):
    """It is no subclass of one of Megatron's, so nothing says how it is split."""


class WithoutBlocks(LanguageModule):
    def forward(self, input_ids):
        return input_ids


def test_more_ranks_than_features_or_experts():
    with refused("1 attention heads of 3 features over 4 .* at most 3"):
        decision_for(make_config(Case(heads=1, groups=1, head_size=3), tp=4), 4)
    with refused("4 experts over 5 .* at most 4"):
        decision_for(make_config(Case(config=MOE), expert_model_parallel_size=5), 1)


def test_stocks_other_checks_still_run():
    with pytest.raises(ValueError, match="fp16"):
        make_config(Case(), tp=2, fp16=True, bf16=True)


def test_delayed_scaling_on_experts_that_do_not_divide():
    config = config_with(make_config(Case(config=MOE)), fp8="hybrid", expert_model_parallel_size=3)
    assert [each.key for each in refused_settings(config)] == ["fp8_uneven_experts"]
    assert not any(refused_settings(config_with(config, fp8_recipe="tensorwise")))
    assert not any(refused_settings(config_with(config, expert_model_parallel_size=2)))


class TestRefusals(DistributedTest):
    def test_every_listed_config_field(self):
        use_parallel()
        config, spec = make_config(Case(config=MOE), 2), get_gpt_layer_local_spec(4)
        for entry in REFUSED.values():
            sizes = "9 heads, 3 KV groups" if entry.needs.includes("heads") else "expert width 19"
            for name in () if entry.instead else entry.fields:
                with refused(f"{name}=2.*{sizes}.* on 2 ranks.*{entry.hint}"):
                    GPTModel(config_with(config, **{name: 2}), spec, 101, 13)

    def test_a_refused_model_that_is_still_alive_harms_no_other(self):
        use_parallel()
        config = config_with(make_config(Case(), 2), test_mode=True)
        with refused("test_mode") as keeps_it_alive:
            GPTModel(config, get_gpt_layer_local_spec(), 101, 13)
        optimizer = torch.optim.SGD(model_of(Case()).parameters())
        optimizer.load_state_dict(optimizer.state_dict())
        assert keeps_it_alive.tb

    def test_a_feature_is_refused_only_once_a_length_is_uneven(self):
        model = model_of(EVEN, sequence=True)
        model.config.test_mode = True
        model(**make_batch(EVEN, 0, 0))
        with refused("test_mode=True.*a sequence of 13 on 2 ranks"):
            model(**make_batch(EVEN.but(lengths=(13,)), 0, 0))

    @pytest.mark.parametrize("argument", ["inference_context", "inference_params"])
    def test_call_arguments(self, argument):
        dynamic = SimpleNamespace(is_static_batching=lambda: False)
        with refused(r"\(dynamic batching\)"):
            model_of(Case())(**make_batch(Case(), 0, 0), **{argument: dynamic})

    def test_all_refusals_come_in_one_message(self):
        use_parallel()
        changes = {"moe_router_load_balancing_type": ["quantile_balancing"], "test_mode": True}
        config = config_with(make_config(Case(config=MOE), 2), **changes)
        with refused("^2 settings are refused:\n") as raised:
            GPTModel(config, get_gpt_layer_local_spec(4), 101, 13)
        _, option, architecture = str(raised.value).splitlines()
        assert "(test_mode=True)" in option and "Turn it off, or choose a tensor" in option
        assert architecture.endswith(
            "(expert width 19 on 2 ranks). Choose a tensor-parallel size that divides every size."
        )

    @pytest.mark.parametrize(
        ("kind", "change", "options", "message"),
        [
            ("bert", {"context_parallel_size": 2}, {}, r"\(context parallelism\)"),
            ("t5", {}, {"position_embedding_type": "relative"}, r"\(relative positions\)"),
            (
                "t5",
                {"pipeline_model_parallel_size": 2, "pipeline_dtype": torch.float32},
                {},
                r"\(a pipeline\)",
            ),
            ("t5", {"window_size": (3, 0)}, {}, "Cross attention with a sliding window"),
        ],
    )
    def test_options_of_bert_and_t5(self, kind, change, options, message):
        use_parallel()
        case = Case(kind=kind, groups=9, config=change)
        with refused(message):
            make_model(case, make_config(case, 2), **options)

    def test_context_parallelism_is_refused_in_our_words_where_sizes_divide(self):
        with refused("context parallelism"):
            model_of(EVEN.but(kind="t5", groups=8), context_parallel_size=2)

    def test_masks_that_stock_rejects_too(self):
        model, batch = model_of(Case()), make_batch(Case(mask="causal"), 0, 0)
        with pytest.raises(TypeError, match=r"torch\.bool"):
            model(**batch | {"attention_mask": batch["attention_mask"].float()})
        with pytest.raises(ValueError, match=r"\[batch, heads, 13, 13\]"):
            model(**batch | {"attention_mask": batch["attention_mask"][..., :7, :7]})

        with pytest.raises(ValueError, match="has 5 heads; give it 1, or all 9"):
            model(**batch | {"attention_mask": torch.eye(13).bool().cuda().expand(1, 5, -1, -1)})

    def test_fp8_is_not_dropped_with_te(self):
        use_parallel()
        if has_te():
            pytest.skip("TE is installed")
        with refused("FP8 and FP4 need Transformer Engine"):
            make_model(EVEN.but(te_spec=True), config_with(make_config(EVEN, 2), fp8="hybrid"))

    def test_custom_layers(self):
        use_parallel()
        spec = get_gpt_layer_local_spec()
        spec.submodules.self_attention.submodules.linear_qkv = OwnLinear
        with refused("linear_qkv=OwnLinear"):
            GPTModel(make_config(Case(), 2), spec, 101, 13)

    def test_other_models(self):
        use_parallel()
        with refused("not made of.*WithoutBlocks"):
            WithoutBlocks(make_config(Case(), 2))(torch.ones(2, 12))

    def test_wrappers_and_optimizers(self):
        model = model_of(Case())
        config = model.config
        with refused("FSDP"):
            mcore_fsdp_adapter.FullyShardedDataParallel(
                config, DistributedDataParallelConfig(), model
            )
        with refused("FSDP"):
            TorchFullyShardedDataParallel(config, DistributedDataParallelConfig(), model)
        for build in (get_megatron_optimizer, muon.get_megatron_muon_optimizer):
            with refused("optimizer='soap'"):
                build(OptimizerConfig(optimizer="soap"), [model])
        with refused("resharding"):
            refit.reshard_model_weights([model], None, None)
