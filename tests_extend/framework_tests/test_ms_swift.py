"""`megatron sft`, `rlhf` and `export` on uneven shards, beside the same command on one rank."""

import os
import sys
from dataclasses import replace
from functools import cache, partial
from types import SimpleNamespace

import pytest
import torch

from mindspeed_tp.local_ranks.pool import RankFailure
from tests_extend.commons import assert_close
from tests_extend.framework_tests import models
from tests_extend.framework_tests.swift_jobs import (
    TRAINING,
    USUAL,
    as_flags,
    build,
    export,
    logged,
    sft,
    write_chats,
)
from tests_extend.harness.programs import CLI, ROOT, run
from tests_extend.harness.ranks import run_on

pytestmark = pytest.mark.ms_swift
IMPORTED_ONCE = [
    "swift.megatron.pipelines.train.rlhf",
    "swift.megatron.trainers.gkd_trainer",
    "swift.megatron.pipelines.export",
]

PACKED, PADDED = {"packing": True, "max_length": 131}, {"padding_free": False}
ADAPTER = {"tuner_type": "lora", "target_modules": "all-linear", "merge_lora": False}
LORA = ADAPTER | {"merge_lora": True}
SPLIT_EXPERTS = {"expert_tensor_parallel_size": 2}
BRIEF = {"train_iters": 2, "no_save_optim": True, "save_safetensors": False}
SAVING = {"save_steps": 2}
# A model on stock's layers keeps stock's default, which ties its optimizer to the TP size.
RESHARDABLE = SAVING | {"dist_ckpt_optim_fully_reshardable": True}


@pytest.fixture(scope="module")
def train(tiny, tmp_path_factory):
    chats = write_chats(tmp_path_factory.mktemp("data") / "chats.jsonl")

    @cache
    def train(kind, **options):
        folder = tmp_path_factory.mktemp("run")
        return folder, *sft(folder, **{"model": tiny(kind), "dataset": chats} | options)

    return train


@pytest.mark.parametrize(
    ("kind", "options", "experts"),
    [
        ("dense", PACKED, {}),
        ("dense", PADDED, {}),
        ("moe", PACKED, SPLIT_EXPERTS),
        ("moe", PADDED, {"expert_model_parallel_size": 2}),
    ],
    ids=["dense-packed", "dense-padded", "moe-packed", "moe-padded"],
)
@pytest.mark.without_te
def test_full_training(train, kind, options, experts):
    _, expected_logits, expected = train(kind, **RESHARDABLE | options)
    folder, logits, steps = train(kind, tp=2, **SAVING | options | experts)
    models.assert_same_steps(steps, expected)
    assert_close(logits, expected_logits)
    assert_close(models.logits_of(folder / "checkpoint-3"), logits)


@pytest.mark.without_te
def test_lora_on_latent_attention_and_a_shared_expert_that_overlaps(train):
    options = PADDED | BRIEF | ADAPTER | {"moe_shared_expert_overlap": True}
    options |= {"target_regex": r".*(self_attention|shared_experts)\.linear_\w+"}
    models.assert_same_steps(train("latent", tp=2, **options)[2], train("latent", **options)[2])


@pytest.mark.without_te
def test_lora_on_the_output_layer_is_refused_before_training(train):
    with pytest.raises(RankFailure, match=r"Target module .* is not supported"):
        train("qwen2", tp=2, **BRIEF | ADAPTER | {"target_modules": "output_layer"})


def test_more_ranks_than_heads(train, tiny):
    test_lora(train, tiny, "one head", PACKED)


@pytest.mark.parametrize("options", [PACKED, PADDED], ids=["packed", "padded"])
@pytest.mark.parametrize("kind", ["dense", "moe"])
@pytest.mark.without_te
def test_lora(train, tiny, kind, options):
    _, expected_logits, expected = train(kind, **RESHARDABLE | options | LORA)
    folder, logits, steps = train(kind, tp=2, **SAVING | options | LORA)
    models.assert_same_steps(steps, expected)
    assert_close(logits, expected_logits)
    assert (logits - models.logits_of(tiny(kind))).abs().max() > 0.1
    assert_close(models.logits_of(folder / "checkpoint-3-merged"), logits)
    assert_close(models.logits_of(tiny(kind), folder / "checkpoint-3"), logits)


@pytest.mark.parametrize(("saved_on", "resumed_on"), [(2, 2), (2, 1), (1, 2)])
@pytest.mark.parametrize(("kind", "tuner"), [("dense", {}), ("dense", LORA), ("moe", LORA)])
def test_resuming(train, kind, tuner, saved_on, resumed_on):
    # Megatron moves an optimizer's state only if the experts have their own in both runs.
    sizes = {2: {"tp": 2}, 1: {"dp": 2, "expert_model_parallel_size": 2} if kind == "moe" else {}}
    options = (SAVING if saved_on == 2 else RESHARDABLE) | PADDED | tuner
    folder, expected_logits, expected = train(kind, **sizes[saved_on], **options)
    start = {"mcore_adapter" if tuner else "mcore_model": folder / "checkpoint-2"}
    _, logits, steps = train(kind, finetune=False, **sizes[resumed_on] | options | start)
    models.assert_same_steps(steps, expected[2:])
    assert_close(logits, expected_logits)


@pytest.mark.parametrize(
    ("student", "teacher", "tp"),
    [("dense", "teacher", 3), ("dividing teacher", "dividing", 2)],
)
def test_distillation_between_vocabularies(train, tiny, student, teacher, tp):
    options = {"rlhf_type": "gkd", "teacher_model": tiny(teacher), "teacher_model_type": "qwen3"}
    options |= {"lmbda": 0, "sft_alpha": 0.5} | BRIEF
    models.assert_same_steps(train(student, tp=tp, **options)[2], train(student, **options)[2])


@pytest.fixture(scope="module")
def preferences(tmp_path_factory):
    file = tmp_path_factory.mktemp("data") / "preferences.jsonl"
    return write_chats(file, rejected_response=lambda n: "No, " * (n % 5) + "I cannot.")


def test_dpo(train, preferences):
    options = {"rlhf_type": "dpo", "dataset": preferences, "lr": 1e-3} | BRIEF
    models.assert_same_steps(train("dense", tp=4, **options)[2], train("dense", **options)[2])


@pytest.mark.without_te
def test_a_reward_model_with_a_stored_head(train, preferences):
    options = {"rlhf_type": "rm", "dataset": preferences, "no_save_optim": True}
    (one, _, expected), (two, _, steps) = (train("reward", tp=tp, **options) for tp in (1, 2))
    models.assert_same_steps(steps, expected)
    heads = (models.weights_in(each / "checkpoint-3")["score.weight"] for each in (two, one))
    assert_close(*heads)


def new_head(folder):
    torch.use_deterministic_algorithms(True)  # It fills new memory with NaN.
    try:
        return build(folder, task_type="seq_cls", num_labels=2)[0].output_layer.weight.detach()
    finally:
        torch.use_deterministic_algorithms(False)


def test_a_new_head_is_zero_so_that_ms_swift_draws_it(tiny):
    for head in run_on(2, new_head, tiny("moe")):
        assert torch.equal(head.cpu(), torch.zeros(2, 36))


def test_kto(train, tmp_path):
    chats = write_chats(tmp_path / "chats.jsonl", label=lambda n: n % 3 > 0)
    options = {"rlhf_type": "kto", "dataset": chats, "lr": 1e-3} | BRIEF
    models.assert_same_steps(train("dense", tp=2, **options)[2], train("dense", **options)[2])


def loss_of_a_ray_worker(*folders):
    """The worker's loss object, without Ray around it."""
    from swift.ray.megatron.loss.gkd import GKDLoss, TeacherOutput

    ids = models.tokens(models.VOCABULARY)[:, :12].cuda()
    loaded = []
    for folder in folders:
        (model,) = chunks = build(folder)
        model.config.bridge.load_weights(chunks, str(folder))
        loaded.append((model, model.eval()(ids, torch.arange(12).expand_as(ids).cuda(), None)))
    (teacher, teachers_logits), (student, logits) = loaded
    loss = GKDLoss(SimpleNamespace(context_parallel_size=1))
    loss.compute_teacher_logits(teacher, [], loss.args)
    taught = TeacherOutput(full_logits=teachers_logits.detach(), labels=ids)
    return loss.loss_func(logits, labels=ids, teacher_output=taught, model=student)[0].item()


def test_distillation_between_vocabularies_for_ray(tiny):
    folders = tiny("teacher"), tiny("dense")
    (expected,) = run_on(1, loss_of_a_ray_worker, *folders)
    assert run_on(2, loss_of_a_ray_worker, *folders) == pytest.approx([expected] * 2, rel=2e-5)


def test_latent_attention(train):
    _, expected_logits, expected = train("latent", **PADDED | BRIEF)
    _, logits, steps = train("latent", tp=2, **PADDED | BRIEF)
    models.assert_same_steps(steps, expected)
    assert_close(logits, expected_logits)


@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ({"tp": 3}, PACKED),
        ({"tp": 2, "cp": 2}, PACKED),
        ({"tp": 2}, PADDED | {"mlp_padding_free": True}),
    ],
    ids=["packed", "context", "mlp_padding_free"],
)
@pytest.mark.without_te
def test_routers_count_no_padding(train, sizes, options):
    """At TP 3 this model has stock's layers, for which ms-swift also pads the vocabulary."""
    options = options | {"moe_aux_loss_coeff": 0.5, "moe_z_loss_coeff": 0.1} | BRIEF
    models.assert_same_steps(train("moe", **sizes, **options)[2], train("moe", **options)[2])


def layers_and_logits(folder):
    chunks = build(folder)
    chunks[0].config.bridge.load_weights(chunks, str(folder))
    return models.has_unaligned_layers(chunks), models.megatron_logits(chunks[0], length=12)


def with_transformers_delta_net(folder):
    """ms-swift registers these classes at its import, if USE_MCORE_GDN is 0."""
    from mcore_bridge.model.gpts.qwen3_next import Qwen3NextBridge, Qwen3NextLoader
    from mcore_bridge.model.register import MODEL_MAPPING

    classes = {"bridge_cls": Qwen3NextBridge, "loader": Qwen3NextLoader}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("USE_MCORE_GDN", "0")
        patch.setitem(MODEL_MAPPING, "qwen3_next", replace(MODEL_MAPPING["qwen3_next"], **classes))
        return layers_and_logits(folder)


@pytest.mark.without_te
def test_an_attention_with_its_own_constructor(tiny):
    for _, logits in run_on(3, with_transformers_delta_net, tiny("qwen3_next")):
        assert_close(logits, models.logits_of(tiny("qwen3_next"))[:, :12])


@pytest.mark.parametrize("kind", ["qwen3_next", "minimax 8/2", "olmoe"])
@pytest.mark.without_te
def test_a_family_with_layers_of_its_own(tiny, kind):
    for _, logits in run_on(3, layers_and_logits, tiny(kind)):
        assert_close(logits, models.logits_of(tiny(kind))[:, :12])


@pytest.mark.parametrize("kind", ["minimax 8/2", "qwen3_next"])
@pytest.mark.without_te
def test_such_a_family_trains(train, kind):
    check_training(train, kind, {"tp": 3}, PACKED)


def check_training(train, kind, sizes, options):
    _, expected_logits, expected = train(kind, **RESHARDABLE | options)
    folder, logits, steps = train(kind, **sizes | SAVING | options)
    models.assert_same_steps(steps, expected)
    assert_close(logits, expected_logits)
    saved = "checkpoint-3-merged" if options.get("merge_lora") else "checkpoint-3"
    assert_close(models.logits_of(folder / saved), logits)


UNEVEN_EXPERTS = {"tp": 3, "expert_model_parallel_size": 3}
EVEN_EXPERTS = {"expert_model_parallel_size": 2}


def test_experts_that_do_not_divide(train):
    check_training(train, "moe", UNEVEN_EXPERTS, PACKED)


@pytest.mark.without_te
def test_lora_on_experts_that_do_not_divide(train, tiny, tmp_path):
    """The first factors are drawn rank by rank, so the oracle resumes from this run."""
    folder, logits, steps = train("moe", **UNEVEN_EXPERTS | SAVING | PACKED | LORA)
    start = {"mcore_adapter": folder / "checkpoint-2", "finetune": False}
    _, expected_logits, expected = train("moe", dp=2, **EVEN_EXPERTS | PACKED | LORA | start)
    models.assert_same_steps(steps[2:], expected)
    assert_close(logits, expected_logits)
    assert_close(models.logits_of(tiny("moe"), folder / "checkpoint-3"), logits)
    options = {"adapters": folder / "checkpoint-3", "merge_lora": True, "to_hf": True}
    merged = export(tmp_path / "merged", model=tiny("moe"), **UNEVEN_EXPERTS | options)
    assert_close(models.logits_of(merged), logits)


def test_an_attention_that_cuts_its_own_gate_is_left_alone(tiny):
    folder = tiny("next 16/2, dividing")
    for is_unaligned, logits in run_on(4, layers_and_logits, folder):
        assert not is_unaligned
        assert_close(logits, models.logits_of(folder)[:, :12])


def test_the_gradient_norm_of_a_model_that_divides(train):
    models.assert_same_steps(train("dividing", tp=2, **BRIEF)[2], train("dividing", **BRIEF)[2])


def load_rerank_and_export(folder):
    (model,) = chunks = build(folder)
    model.config.bridge.load_weights(chunks, str(folder))
    model.tokenizer = SimpleNamespace(convert_tokens_to_ids={"yes": 6, "no": 2}.get)
    weight, states = model.shared_embedding_or_output_weight(), torch.eye(model.config.hidden_size)
    own = states.chunk(2)[torch.distributed.get_rank()]  # The export has sequence parallelism.
    scores = model._forward_generative_reranker(own.cuda(), weight).detach().cpu()
    return models.megatron_logits(model), scores, dict(model.config.bridge.export_weights(chunks))


def test_a_rank_without_vocabulary(tiny):
    expected = models.weights_in(folder := tiny("7 tokens"))
    rows = expected["model.embed_tokens.weight"]
    for logits, scores, exported in run_on(2, load_rerank_and_export, folder):
        assert_close(logits, models.logits_of(folder))
        assert_close(scores[:, 0], rows[6] - rows[2])
        models.assert_same_weights(exported, expected)


@pytest.mark.parametrize("sizes", [{"tp": 3, "pp": 2}, {"tp": 2, "cp": 2}], ids=["pp", "cp"])
def test_lora_beside_other_parallelism(train, sizes):
    """A later stage draws other factors, so both runs start from one adapter."""
    start = {"adapters": train("dense", **RESHARDABLE | PACKED | LORA)[0] / "checkpoint-3"}
    options = PACKED | ADAPTER | BRIEF | start
    models.assert_same_steps(train("dense", **sizes, **options)[2], train("dense", **options)[2])


def test_glm_4_7_flash_on_8_ranks(tiny):
    for _, logits in run_on(8, layers_and_logits, tiny("glm4 lite")):
        assert_close(logits, models.logits_of(tiny("glm4 lite"))[:, :12])


def test_a_pipeline(train):
    one, _, expected = train("dense", **RESHARDABLE | PACKED)
    folder, _, steps = train("dense", tp=2, pp=2, **PACKED)
    models.assert_same_steps(steps, expected)
    assert_close(*(models.logits_of(each / "checkpoint-3") for each in (folder, one)))


@pytest.mark.parametrize(("kind", "experts"), [("dense", {}), ("moe", SPLIT_EXPERTS)])
def test_a_round_trip_is_exact(tiny, tmp_path, kind, experts):
    stored = export(tmp_path / "mcore", 2, model=tiny(kind), to_mcore=True, **experts)
    back = export(tmp_path / "hf", 2, mcore_model=stored, to_hf=True, **experts)
    models.assert_same_weights(*(models.load(each).state_dict() for each in (back, tiny(kind))))


def test_a_peft_adapter_is_loaded_and_merged(train, tiny, tmp_path):
    folder, logits, _ = train("dense", **RESHARDABLE | PADDED | LORA)
    options = {"adapters": folder / "checkpoint-3", "merge_lora": True, "to_hf": True}
    merged = export(tmp_path / "merged", 2, model=tiny("dense"), **options)
    assert_close(models.logits_of(merged), logits)


def load_and_export(folder):
    chunks = build(folder)
    bridge = chunks[0].config.bridge
    load = partial(bridge.load_weights, chunks, str(folder))
    models.assert_little_memory(chunks, load, partial(bridge.export_weights, chunks))


def test_memory_in_loading_and_exporting(tiny):
    run_on(2, load_and_export, tiny("deep"))


def is_unaligned(folder):
    return models.has_unaligned_layers(build(folder))


def test_a_model_that_divides_keeps_stocks_layers(tiny):
    assert run_on(2, is_unaligned, tiny("dense")) == [True, True]
    assert run_on(2, is_unaligned, tiny("dividing")) == [False, False]


@pytest.mark.hub
def test_the_example_with_the_real_command(smollm2, tmp_path):
    command = tmp_path / "megatron"  # as pip would install it
    command.write_text(f'#!/bin/sh\nexec "{sys.executable}" -m swift.cli._megatron.main "$@"\n')
    command.chmod(0o755)
    exact = USUAL | TRAINING | {"model": smollm2, "global_batch_size": 2, "lr": 1e-3}
    example = "bash", ROOT / "examples/ms_swift_lora.sh", tmp_path, *as_flags(exact)
    variables = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "MASTER_ADDR": "127.0.0.1"}
    assert run(*CLI, "run", *example, **variables).count("unaligned layers, by TP rank") == 1

    logits, expected = sft(tmp_path / "one", dataset=tmp_path / "chats.jsonl", **exact | ADAPTER)
    models.assert_same_steps(logged(tmp_path / "run"), expected)
    assert_close(models.logits_of(smollm2, tmp_path / "run/checkpoint-3"), logits)
