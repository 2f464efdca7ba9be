"""NeMo RL's workers, beside the same config on one rank. `ci/run_cell nemo-rl` takes a checkout."""

from functools import cache
from importlib.util import find_spec

import pytest
import torch

from mindspeed_tp import UnsupportedError
from tests_extend.commons import assert_close
from tests_extend.framework_tests import models, nemo_rl_jobs
from tests_extend.framework_tests.verl_jobs import seeded_adapters, sequences
from tests_extend.harness.ranks import close_pools, run_on

pytestmark = [
    pytest.mark.checkout,
    pytest.mark.nemo_rl,
    pytest.mark.skipif(not find_spec("nemo_rl"), reason="needs a checkout of NeMo RL"),
]
IMPORTED_ONCE = [
    "nemo_rl.models.policy.workers.megatron_policy_worker",
    "nemo_rl.models.value.workers.megatron_value_worker",
]

TP2, TP3 = (f"tensor_model_parallel_size={n} sequence_parallel=true" for n in (2, 3))
UNEVEN_EXPERTS = "expert_model_parallel_size=3"
PADDED = "sequence_packing.enabled=false"
FUSED = """use_linear_ce_fusion_loss=true linear_ce_fusion_chunk_size=5
    distributed_data_parallel_config.overlap_param_gather=false"""


@pytest.fixture(scope="module")
def train(tiny, tmp_path_factory):
    @cache
    def train(kind, ranks=1, of_megatron="", settings="", resume=None):
        folder = tmp_path_factory.mktemp("run")
        job = tiny(kind), folder, of_megatron, settings, resume
        return folder, run_on(ranks, nemo_rl_jobs.two_steps, *job, timeout=400)

    return train


def check(results, expected, folder):
    ((_, expected_norms, expected_weights),) = expected
    model, drawn = models.load(folder), sequences(models.VOCABULARY)
    for log_probs, norms, weights in results:
        for n, found in log_probs.items():
            logits = model(drawn[n][None]).logits[0, :-1]
            assert_close(found, logits.log_softmax(-1).gather(-1, drawn[n][1:, None])[:, 0])
        models.assert_same_steps(norms, expected_norms)
        models.assert_same_weights(weights, expected_weights, 2e-5)
    name = "model.layers.0.self_attn.q_proj.weight"
    assert (weights[name] - model.get_parameter(name)).abs().max() > 1e-3


@pytest.mark.parametrize(
    ("kind", "ranks", "of_megatron", "settings"),
    [
        ("dense", 4, TP2, ""),
        ("dense", 3, "tensor_model_parallel_size=3", PADDED),
        ("dense", 4, f"{TP2} context_parallel_size=2", "make_sequence_length_divisible_by=8"),
        ("moe", 2, f"{TP2} expert_tensor_parallel_size=2", ""),
        ("moe", 6, f"{TP3} {UNEVEN_EXPERTS} pipeline_model_parallel_size=2", ""),
    ],
    ids=[
        "data parallel",
        "padded",
        "context parallel",
        "split experts",
        "uneven experts in stages",
    ],
)
def test_two_steps_and_the_rollouts_weights(train, tiny, kind, ranks, of_megatron, settings):
    check(train(kind, ranks, of_megatron, settings)[1], train(kind)[1], tiny(kind))


def test_resuming_at_another_size(train):
    folder, ((_, norms, weights), *_) = train("dense", 4, TP2, "")
    _, ((_, resumed_norms, resumed), *_) = train("dense", 3, TP3, resume=folder / "saved")
    models.assert_same_steps(resumed_norms, norms[1:])
    models.assert_same_weights(resumed, weights, 2e-5)


def with_lora(folder, output, of_megatron):
    with seeded_adapters():
        lora = "peft.enabled=true peft.dim=3 peft.lora_dtype=null"
        return nemo_rl_jobs.two_steps(folder, output, f"{of_megatron} {lora}", "")


def test_lora(tiny, tmp_path):
    expected = run_on(1, with_lora, tiny("dense"), tmp_path / "one", "")
    check(run_on(3, with_lora, tiny("dense"), tmp_path / "three", TP3), expected, tiny("dense"))


def test_the_layout_is_logged_once(tiny, tmp_path):
    models.assert_logs_the_layout(nemo_rl_jobs.start, tiny("dense"), tmp_path, TP2)


def top_logits(folder, output):
    worker, _ = nemo_rl_jobs.start(folder, output, TP3, PADDED, init_optimizer=False)
    data = nemo_rl_jobs.batch(worker)
    return worker.get_topk_logits(data=data, k=8)


def test_a_teachers_top_logits(tiny, tmp_path):
    logits = models.load(tiny("dense"))(sequences(models.VOCABULARY)[0][None]).logits
    expected = logits[0].topk(8)
    for found in run_on(3, top_logits, tiny("dense"), tmp_path):
        assert_close(found["topk_logits"][0, :13], expected.values)
        assert torch.equal(found["topk_indices"][0, :13], expected.indices)


def values_and_a_step(folder, output, of_megatron):
    from megatron.core.utils import unwrap_model
    from nemo_rl.algorithms.loss.loss_functions import MseValueLossConfig, MseValueLossFn

    worker, config = nemo_rl_jobs.start(folder, output, of_megatron, role="value")
    for parameter in unwrap_model(worker.model).output_layer.parameters():
        parameter.data.copy_(torch.linspace(-1, 1, parameter.numel()).view_as(parameter))
    worker.optimizer.reload_model_params()
    data = nemo_rl_jobs.batch(worker, returns=torch.ones(4, 13))
    data["values"] = worker.get_values(data=data)["values"]
    result = worker.train(data, MseValueLossFn(MseValueLossConfig(**config["value_loss_fn"])))
    values = nemo_rl_jobs.by_sequence(data, worker.get_values(data=data)["values"])
    return torch.cat([values[n] for n in range(4)]), result["grad_norm"].item()


def test_a_critic(tiny, tmp_path):
    ((expected, expected_norm),) = run_on(1, values_and_a_step, tiny("dense"), tmp_path, "")
    for values, norm in run_on(3, values_and_a_step, tiny("dense"), tmp_path, TP3):
        assert_close(values, expected)
        assert norm == pytest.approx(expected_norm, rel=2e-5)


def sft_step(folder, output, of_megatron, settings=PADDED):
    from nemo_rl.algorithms.loss.loss_functions import NLLLossFn

    worker, _ = nemo_rl_jobs.start(folder, output, of_megatron, settings)
    loss = NLLLossFn(use_linear_ce_fusion=FUSED in of_megatron)
    result = worker.train(nemo_rl_jobs.batch(worker), loss)
    return (result["global_loss"].item(), result["grad_norm"].item()), nemo_rl_jobs.for_rollout(
        worker
    )


def refused(message, *job):
    with pytest.raises(UnsupportedError, match=message):
        sft_step(*job)


def test_a_draft_model_is_refused(tiny, tmp_path):
    run_on(2, refused, "draft model", tiny("dense"), tmp_path, TP2, f"{PADDED} draft.enabled=true")


def test_the_fused_loss(tiny, tmp_path):
    fused, uneven = f"{TP2} {FUSED}", f"{PADDED} make_sequence_length_divisible_by=1"
    ((expected, expected_weights),) = run_on(1, sft_step, tiny("dense"), tmp_path, "")
    try:
        for step, weights in run_on(2, sft_step, tiny("dense"), tmp_path, fused):
            models.assert_same_steps(step, expected)
            models.assert_same_weights(weights, expected_weights, 2e-5)
        run_on(2, refused, "to a multiple of the TP", tiny("dense"), tmp_path, fused, uneven)
        run_on(2, refused, "none of the vocabulary", tiny("7 tokens"), tmp_path, fused)
    finally:
        close_pools()  # NeMo RL has replaced GPTModel.forward for good.
