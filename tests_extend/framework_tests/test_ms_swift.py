"""`megatron sft` and `megatron export` on uneven shards, beside the same command on one rank."""

import os
import sys
from functools import cache, partial

import pytest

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
IMPORTED_ONCE = ["swift.megatron.pipelines.train.sft", "swift.megatron.pipelines.export"]

PACKED, PADDED = {"packing": True, "max_length": 131}, {"padding_free": False}
ADAPTER = {"tuner_type": "lora", "target_modules": "all-linear", "merge_lora": False}
LORA = ADAPTER | {"merge_lora": True}
SPLIT_EXPERTS = {"expert_tensor_parallel_size": 2}
RESHARDABLE = {"save_steps": 2, "dist_ckpt_optim_fully_reshardable": True}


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
def test_full_training(train, kind, options, experts):
    _, expected_logits, expected = train(kind, **RESHARDABLE | options)
    folder, logits, steps = train(kind, tp=2, **RESHARDABLE | options | experts)
    models.assert_same_steps(steps, expected)
    assert_close(logits, expected_logits)
    assert_close(models.logits_of(folder / "checkpoint-3"), logits)


def test_more_ranks_than_heads(train, tiny):
    test_lora(train, tiny, "one head", PACKED)


@pytest.mark.parametrize("options", [PACKED, PADDED], ids=["packed", "padded"])
@pytest.mark.parametrize("kind", ["dense", "moe"])
def test_lora(train, tiny, kind, options):
    _, expected_logits, expected = train(kind, **RESHARDABLE | options | LORA)
    folder, logits, steps = train(kind, tp=2, **RESHARDABLE | options | LORA)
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
    options = RESHARDABLE | PADDED | tuner
    folder, expected_logits, expected = train(kind, **sizes[saved_on], **options)
    start = {"mcore_adapter" if tuner else "mcore_model": folder / "checkpoint-2"}
    _, logits, steps = train(kind, finetune=False, **sizes[resumed_on] | options | start)
    models.assert_same_steps(steps, expected[2:])
    assert_close(logits, expected_logits)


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
    run(*CLI, "run", *example, PATH=f"{tmp_path}:{os.environ['PATH']}", MASTER_ADDR="127.0.0.1")

    logits, expected = sft(tmp_path / "one", dataset=tmp_path / "chats.jsonl", **exact | ADAPTER)
    models.assert_same_steps(logged(tmp_path / "run"), expected)
    assert_close(models.logits_of(smollm2, tmp_path / "run/checkpoint-3"), logits)
