"""verl's Megatron engine on uneven shards, beside `transformers`."""

from functools import cache, partial

import pytest
import torch
from megatron.core.utils import unwrap_model

from mindspeed_tp import UnsupportedError
from tests_extend.commons import assert_close, forget_groups
from tests_extend.framework_tests import models, verl_jobs
from tests_extend.harness.ranks import run_on

pytestmark = pytest.mark.verl
IMPORTED_ONCE = ["verl.workers.engine.megatron.transformer_impl", "mbridge"]

TP = {"tensor_model_parallel_size": 2}


@cache
def by_transformers(folder):
    """Log-probabilities and entropy, and the model after one of verl's steps."""
    model, log_probs, entropy = models.load(folder), [], []
    for ids in verl_jobs.sequences(model.config.vocab_size):
        logits = model(ids[None]).logits[0, :-1] / verl_jobs.TEMPERATURE
        distribution = torch.distributions.Categorical(logits=logits)
        log_probs.append(distribution.log_prob(ids[1:]))
        entropy.append(distribution.entropy())
    outputs = torch.cat(log_probs), torch.cat(entropy)
    verl_jobs.loss_of(*outputs).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    torch.optim.Adam(model.parameters(), lr=1e-2, eps=1e-4).step()
    return outputs, model


def check(folder, stepped_folder, ranks, **options):
    expected, stepped = by_transformers(folder)
    stepped.save_pretrained(stepped_folder)
    results = run_on(ranks, verl_jobs.infer_and_step, folder, options, timeout=400)
    for outputs in results[-1][0]:
        for ours, theirs in zip(outputs, expected, strict=True):
            assert_close(ours, theirs)
    for _, before, after in results:
        models.assert_same_weights(before, models.weights_in(folder))
        models.assert_same_weights(after, models.weights_in(stepped_folder), 2e-5)


@pytest.mark.parametrize("remove_padding", [True, False])
@pytest.mark.parametrize("kind", ["dense", "moe"])
@pytest.mark.without_te
def test_log_probs_a_step_and_the_rollouts_weights(tiny, tmp_path, kind, remove_padding):
    check(tiny(kind), tmp_path, 2, use_remove_padding=remove_padding, **TP)


def test_whole_experts_on_each_rank(tiny, tmp_path):
    experts = {"expert_model_parallel_size": 2, "expert_tensor_parallel_size": 1}
    check(tiny("moe"), tmp_path, 2, **TP | experts)


@pytest.mark.parametrize("stages", [1, 2])
def test_experts_that_do_not_divide(tiny, tmp_path, stages):
    sizes = {"tensor_model_parallel_size": 3, "pipeline_model_parallel_size": stages}
    experts = {"expert_model_parallel_size": 3, "expert_tensor_parallel_size": 1}
    check(tiny("moe"), tmp_path, 3 * stages, **sizes | experts)


def test_more_ranks_than_heads(tiny, tmp_path):
    check(tiny("one head"), tmp_path, 2, **TP)


def test_a_pipeline(tiny, tmp_path):
    check(tiny("dense"), tmp_path, 4, pipeline_model_parallel_size=2, **TP)


def test_an_actor_and_its_reference_log_their_layout_once(tiny):
    models.assert_logs_the_layout(verl_jobs.infer_and_step, tiny("dense"), TP)


def test_a_rank_without_vocabulary(tiny, tmp_path):
    check(tiny("7 tokens"), tmp_path, 2, **TP)


def two_steps(folder, tp, save=None, load=None, **options):
    options["tensor_model_parallel_size"] = tp
    return run_on(tp, verl_jobs.two_steps, folder, options, save, load, timeout=400)[0]


def test_resuming_at_the_same_and_at_another_size(tiny, tmp_path):
    unbroken = two_steps(tiny("dense"), 3, save=tmp_path)
    models.assert_same_weights(two_steps(tiny("dense"), 3, load=tmp_path), unbroken)
    models.assert_same_weights(two_steps(tiny("dense"), 4, load=tmp_path), unbroken, 2e-5)


@pytest.mark.without_te
def test_routers_count_no_padding(tiny):
    losses = {"moe_router_load_balancing_type": "aux_loss", "moe_aux_loss_coeff": 0.5}
    run = partial(two_steps, tiny("moe"), overrides=losses)
    expected = run(1, use_remove_padding=True)
    for remove_padding in (True, False):
        models.assert_same_weights(run(2, use_remove_padding=remove_padding), expected, 2e-5)


@pytest.mark.parametrize("sequence_parallel", [True, False])
def test_fused_log_probs(tiny, tmp_path, sequence_parallel):
    options = {"use_fused_kernels": True, "sequence_parallel": sequence_parallel}
    check(tiny("2049 tokens"), tmp_path, 2, **TP | options)


def infer_with_fused_kernels(folder):
    forget_groups()
    engine = verl_jobs.start(folder, forward_only=True, use_fused_kernels=True, **TP)
    with pytest.raises(UnsupportedError, match="use_fused_kernels"):
        verl_jobs.infer(engine, 2)


def test_fused_log_probs_are_refused_where_a_rank_has_no_vocabulary(tiny):
    run_on(2, infer_with_fused_kernels, tiny("7 tokens"), timeout=400)


def export_shards(folder):
    from verl.workers.engine.megatron.delta_export import build_export_index

    forget_groups()
    engine = verl_jobs.start(folder, forward_only=True, **TP)
    with pytest.raises(UnsupportedError, match="Send whole weights"):
        build_export_index(engine.bridge, engine.module)


def test_handing_out_shards_is_refused(tiny):
    run_on(2, export_shards, tiny("dense"))


def load_and_export(folder):
    forget_groups()
    engine = verl_jobs.start(folder, forward_only=True, **TP)
    load = partial(engine.bridge.load_weights, engine.module, str(folder))
    models.assert_little_memory(engine.module, load, lambda: engine.get_per_tensor_param()[0])


def test_memory_in_loading_and_exporting(tiny):
    run_on(2, load_and_export, tiny("deep"))


def values_of(folder):
    forget_groups()
    critic = verl_jobs.start(folder, critic=True, **TP)
    head = unwrap_model(critic.module[0]).output_layer
    with critic.eval_mode():
        values = critic.infer_batch(verl_jobs.batch(critic, 2))["model_output"]["values"]
    return torch.cat(values.unbind()).detach(), head.weight.detach(), head.bias


def test_a_critic(tiny):
    body, drawn = models.load(tiny("dense")).model, verl_jobs.sequences(models.VOCABULARY)
    hidden = torch.cat([body(ids[None]).last_hidden_state[0] for ids in drawn])
    for values, weight, bias in run_on(2, values_of, tiny("dense")):
        assert_close(values, torch.nn.functional.linear(hidden, weight, bias)[:, 0])


def infer(folder):
    forget_groups()
    engine = verl_jobs.start(folder, forward_only=True, **TP)
    return verl_jobs.infer(engine, 2), models.has_unaligned_layers(engine.module)


def test_a_model_that_divides_keeps_stocks_layers(tiny):
    for outputs, is_unaligned in run_on(2, infer, tiny("dividing")):
        assert not is_unaligned
        assert_close(torch.stack(outputs), torch.stack(by_transformers(tiny("dividing"))[0]))


@pytest.mark.hub
def test_a_published_model(smollm2):
    for outputs, is_unaligned in run_on(2, infer, smollm2):
        assert is_unaligned
        assert_close(torch.stack(outputs), torch.stack(by_transformers(smollm2)[0]))
