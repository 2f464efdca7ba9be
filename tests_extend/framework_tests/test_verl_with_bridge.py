"""verl on its default route, through Megatron-Bridge, and that older Megatron-Bridge by itself."""

import pytest
import torch

from tests_extend.commons import assert_close
from tests_extend.framework_tests import bridge_jobs, models, test_verl, verl_jobs
from tests_extend.framework_tests.swift_jobs import write_chats
from tests_extend.harness.ranks import close_pools, run_on

pytestmark = pytest.mark.verl_with_bridge
IMPORTED_ONCE = ["verl.workers.engine.megatron.transformer_impl", "megatron.bridge"]

BRIDGE = {"vanilla_mbridge": False}
THREE = BRIDGE | {"tensor_model_parallel_size": 3}
UNEVEN_EXPERTS = {"expert_model_parallel_size": 3, "expert_tensor_parallel_size": 1}


@pytest.mark.parametrize(
    ("kind", "ranks", "options"),
    [
        ("dense", 3, {}),
        ("moe", 3, UNEVEN_EXPERTS),
        ("moe", 6, UNEVEN_EXPERTS | {"pipeline_model_parallel_size": 2}),
        ("2049 tokens", 3, {"use_fused_kernels": True}),
    ],
    ids=["dense", "uneven experts", "a pipeline", "fused log-probabilities"],
)
def test_log_probs_a_step_and_the_rollouts_weights(tiny, tmp_path, kind, ranks, options):
    test_verl.check(tiny(kind), tmp_path, ranks, **THREE | options)


def test_resuming_at_another_size(tiny, tmp_path):
    unbroken = test_verl.two_steps(tiny("dense"), 3, save=tmp_path, **BRIDGE)
    resumed = test_verl.two_steps(tiny("dense"), 2, load=tmp_path, **BRIDGE)
    models.assert_same_weights(resumed, unbroken, 2e-5)


def test_lora_on_experts_that_do_not_divide(tiny):
    options = BRIDGE | {"lora": {"rank": 3, "alpha": 6, "merge": True}}
    expected = test_verl.two_steps(tiny("moe"), 1, **options)
    merged = test_verl.two_steps(tiny("moe"), 3, **options | UNEVEN_EXPERTS)
    models.assert_same_weights(merged, expected, 2e-5)
    name = "model.layers.0.mlp.experts.3.up_proj.weight"
    assert not torch.equal(merged[name], models.weights_in(tiny("moe"))[name])


def test_the_sft_trainer(tiny, tmp_path):
    import pandas

    chats, data = write_chats(tmp_path / "chats.jsonl"), tmp_path / "chats.parquet"
    pandas.read_json(chats, lines=True).to_parquet(data)

    def train(tp):
        words = f"""engine=megatron optim=megatron model.path={tiny("dense")}
            engine.tensor_model_parallel_size={tp} engine.vanilla_mbridge=False
            engine.override_transformer_config.attention_backend=auto
            data.train_files={data} data.train_batch_size=4 data.num_workers=0
            optim.lr=1e-2 +optim.override_optimizer_config.adam_eps=1e-4
            trainer.total_training_steps=3 trainer.logger=[console]
            trainer.default_local_dir={tmp_path / str(tp)}"""
        return run_on(tp, verl_jobs.sft, words.split(), timeout=400)[0]

    models.assert_same_weights(train(3), train(1), 2e-5)


def test_gemma_2(tiny, tmp_path):
    """Megatron-Bridge 0.8 lacks it. Its core attention is no subclass of Megatron's."""
    for logits in run_on(3, bridge_jobs.round_trip, tiny("gemma2"), tmp_path, {"tp": 3}):
        assert_close(logits, models.logits_of(tiny("gemma2")))
    models.assert_same_weights(models.weights_in(tmp_path), models.weights_in(tiny("gemma2")))


def test_routing_replay(tiny):
    try:
        ((routes, weights),) = run_on(1, verl_jobs.step_on_other_routes, tiny("moe"), BRIDGE)
        results = run_on(3, verl_jobs.step_on_other_routes, tiny("moe"), THREE | UNEVEN_EXPERTS)
    finally:
        close_pools()  # verl has replaced Megatron's router for good.
    for our_routes, our_weights in results:
        assert torch.equal(our_routes, routes)
        models.assert_same_weights(our_weights, weights, 2e-5)
    name, without_replay = "lm_head.weight", test_verl.by_transformers(tiny("moe"))[1]
    assert (weights[name] - without_replay.get_parameter(name)).abs().max() > 1e-3
