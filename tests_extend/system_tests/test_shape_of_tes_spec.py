"""TE's spec gives TE's parameters, with TE or without, and the former names still serve."""

import copy

import pytest
import torch
import torch.distributed as dist

from mindspeed_tp import UnsupportedError, sharding
from mindspeed_tp.backends.kernels import gemm
from mindspeed_tp.backends.libraries import has_te
from tests_extend.commons import assert_close, use_parallel
from tests_extend.harness.cases import EVEN, MLA, MOE, Case, Parallel
from tests_extend.harness.direct import model_and_batch
from tests_extend.harness.models import make_config, make_model
from tests_extend.harness.shards import local_name
from tests_extend.harness.training import Trainer, assert_matches_one_rank
from tests_extend.unit_tests.common import DistributedTest

pytestmark = [pytest.mark.parity, pytest.mark.te]
without_te = pytest.mark.skipif(has_te(), reason="TE is installed")
EXPERTS = MOE | {"moe_grouped_gemm": True, "moe_layer_freq": [0, 1]}
CASES = [Case(config={"qk_layernorm": True}), Case(config=MLA | EXPERTS | {"mtp_num_layers": 1})]


class TestNames(DistributedTest):
    def test_parameters_and_extra_states(self):
        model, _ = model_and_batch(Case(te_spec=True, config=EXPERTS | {"qk_layernorm": True}))
        keys = model.state_dict().keys()
        assert keys >= {
            "decoder.layers.0.self_attention.linear_qkv.layer_norm_weight",
            "decoder.layers.0.self_attention.q_layernorm._extra_state",
            "decoder.layers.0.self_attention.core_attention._extra_state",
            "decoder.layers.0.mlp.linear_fc1.layer_norm_weight",
            "decoder.layers.1.pre_mlp_layernorm._extra_state",
            "decoder.layers.1.mlp.experts.linear_fc2.weight3",
            "decoder.final_layernorm._extra_state",
        }
        assert not [key for key in keys if "input_layernorm" in key or "local_experts" in key]

    @pytest.mark.parametrize("case", CASES, ids=["dense", "latent experts"])
    def test_the_local_specs_keys_load(self, case):
        local, batch = model_and_batch(case)
        use_parallel(seed=5)
        model = make_model(asked := case.but(te_spec=True), make_config(asked, 2, sequence=True))
        saved = local.state_dict()
        model.load_state_dict(saved)
        assert saved.keys() == local.state_dict().keys()
        assert_close(model(**batch), local(**batch))
        loaded = {local_name(name): each for name, each in model.named_parameters()}
        for name, parameter in local.named_parameters():
            if "down_proj" not in name:  # TE's spec has these whole.
                assert torch.equal(loaded[name], parameter), name

    def test_a_key_that_is_really_missing_is_still_reported(self):
        model, _ = model_and_batch(Case(te_spec=True))
        saved = model.state_dict()
        del saved["decoder.layers.1.mlp.linear_fc1.layer_norm_bias"]
        with pytest.raises(RuntimeError, match=r"Missing key.*linear_fc1\.layer_norm_bias"):
            model.load_state_dict(saved)

    def test_a_copy_knows_its_own_parameters(self):
        model, batch = model_and_batch(Case(te_spec=True, config=MOE))
        groups = {id(group): group for group in dist.distributed_c10d._world.pg_map}
        twin = copy.deepcopy(model, groups)
        assert torch.equal(twin(**batch), model(**batch))
        for ours, theirs in zip(twin.parameters(), model.parameters(), strict=True):
            assert sharding.rows(ours) == sharding.rows(theirs)

    def test_an_optimizers_own_state_stays_after_the_local_specs_weights(self):
        trainer = Trainer(EVEN.but(te_spec=True), Parallel(2))
        trainer.chunks[0].load_state_dict(model_and_batch(EVEN)[0].state_dict())
        trainer.backward(0), trainer.update()
        saved = copy.deepcopy(trainer.optimizer.state_dict())
        trainer.optimizer.load_state_dict(copy.deepcopy(saved))
        torch.testing.assert_close(trainer.optimizer.state_dict()["state"], saved["state"])

    def test_the_local_spec_refuses_a_per_rank_optimizer_in_tes_order(self):
        trainer = Trainer(Case(te_spec=True), Parallel(2))
        trainer.backward(0), trainer.update()
        with pytest.raises(UnsupportedError, match="in the order of TE's spec"):
            Trainer(Case(), Parallel(2)).optimizer.load_state_dict(trainer.optimizer.state_dict())

    @without_te
    def test_the_local_spec_keeps_stocks_keys(self):
        use_parallel()
        keys = make_model(Case(), make_config(Case(), 2)).state_dict()
        assert "decoder.final_layernorm._extra_state" not in keys


@without_te
@pytest.mark.parametrize(
    ("case", "parallel"),
    [
        (Case(config=MOE), Parallel(3, sequence=True)),
        (
            Case(config=MOE | {"add_bias_linear": True}),
            Parallel(2, expert_tp=1, ep=2, sequence=True),
        ),
        (Case(frozen="linear_fc2", config=MOE), Parallel(2, sequence=True)),
        (Case(config=MLA), Parallel(2)),
        (
            EVEN.but(config=MOE | {"moe_ffn_hidden_size": 24, "test_mode": True}),
            Parallel(2, sequence=True),
        ),
    ],
    ids=["grouped", "with biases", "frozen", "latent", "among stock's layers"],
)
def test_training(case, parallel):
    run = assert_matches_one_rank(case.but(te_spec=True, named_weights=parallel.ep > 1), parallel)
    assert ("TEGroupedMLP" in run.classes) == ("num_moe_experts" in case.config)


def test_cudas_grouped_product_by_torchs_version_for_the_cpu(monkeypatch):
    x, matrices = torch.randn(37, 72), [torch.randn(40, 72).t() for _ in range(3)]
    expected = torch.cat([x[:20] @ matrices[0], x[20:] @ matrices[2]])
    assert_close(gemm.grouped_gemm(x, matrices, [20, 0, 17]), expected)
    monkeypatch.setattr(gemm, "_fits_cuda", lambda *_: True)
    assert_close(gemm.grouped_gemm(x, matrices, [20, 0, 17]), expected)
