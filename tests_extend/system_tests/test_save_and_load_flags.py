"""`--save` and `--load` of `megatron.training`."""

import json
import math
import os
import re

import pytest
import torch

from mindspeed_tp.checkpoint import export_hf, import_hf
from mindspeed_tp.checkpoint.torch_dist import read_metadata
from mindspeed_tp.layout.record import RECORD
from mindspeed_tp_patches.policy.job import job
from tests_extend.harness import releases
from tests_extend.harness.hf_models import assert_same_bits, edit, logits_of, save_tiny
from tests_extend.harness.launch_scripts import logged, needs_training, pretrain
from tests_extend.harness.programs import ROOT

pytestmark = [needs_training, pytest.mark.training]

DIVIDING = """--transformer-impl local --num-attention-heads 6 --num-query-groups 6
    --ffn-hidden-size 48 --seq-length 30"""
EXPERTS = "--num-experts 8 --moe-token-dispatcher-type alltoall --micro-batch-size 1"
REPORT_REFUSAL = ROOT / "tests_extend/harness/pretrain_refused.py"
DIE_IN_THE_SECOND_SAVE = """
import os, sys
if os.environ.get("RANK") == "1":
    rank = int(os.environ.setdefault("RANK_PID", str(os.getpid())))  # a child may do the writing
    def watch(event, arguments):
        if event == "open" and "iter_0000004/__" in str(arguments[0]):
            os.kill(rank, 9)
            os._exit(1)
    sys.addaudithook(watch)
"""


def third_step_and_validation(output):
    """The validation follows the fourth step, whose own line averages both after a resume."""
    return [
        float(re.search(f"{line}.*?lm loss(?: value)?: (\\S+)", output)[1])
        for line in (r"iteration +3/", "validation loss at iteration 4")
    ]


def go_back_to_step_2(folder):
    (folder / "latest_checkpointed_iteration.txt").write_text("2")
    (folder / "latest_train_state.pt").unlink(missing_ok=True)


@pytest.mark.long
def test_from_eight_ranks_to_seven(tmp_path):
    flags = f"--use-distributed-optimizer --save {tmp_path} --load {tmp_path} --save-interval 2"
    whole = third_step_and_validation(pretrain(flags, tp=8))
    go_back_to_step_2(tmp_path)
    assert third_step_and_validation(pretrain(flags, tp=7)) == pytest.approx(whole, rel=2e-5)


@pytest.mark.long
def test_a_rank_killed_in_a_save_leaves_the_last_checkpoint(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(DIE_IN_THE_SECOND_SAVE)
    flags = f"--save {tmp_path}/run --load {tmp_path}/run --save-interval 2"
    with monkeypatch.context() as patch:
        patch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
        killed = third_step_and_validation(pretrain(flags, tp=2, code=1, torchrun=True))
    assert (tmp_path / "run/iter_0000004").is_dir()
    resumed = pretrain(flags, tp=2)
    assert "at iteration 2" in resumed
    assert third_step_and_validation(resumed) == killed


@pytest.mark.long
def test_the_legacy_format_resumes_at_its_layout_or_after_a_conversion(tmp_path):
    flags = f"--ckpt-format torch --save {tmp_path} --load {tmp_path} --save-interval 2"
    whole = third_step_and_validation(pretrain(flags, tp=2))
    go_back_to_step_2(tmp_path)
    assert third_step_and_validation(pretrain(flags, tp=2)) == whole
    assert "is in a per-rank format" in pretrain(flags, tp=1, code=1)

    go_back_to_step_2(tmp_path)
    advice = f"--ckpt-convert-format torch_dist --ckpt-convert-save {tmp_path}/new"
    pretrain(f"{flags} {advice} --dist-ckpt-optim-fully-reshardable", tp=2)
    for folder, is_per_rank in ((tmp_path, True), (tmp_path / "new/torch_dist", False)):
        stored = json.loads((folder / "iter_0000002" / RECORD).read_text())
        assert stored["per_rank"]["weights"] == is_per_rank
    converted = pretrain(f"--load {tmp_path}/new/torch_dist", tp=3)
    assert third_step_and_validation(converted) == pytest.approx(whole, rel=2e-5)


@pytest.mark.long
def test_per_rank_files_resume_where_an_option_keeps_stocks_experts(tmp_path):
    flags = f"""{EXPERTS} --moe-ffn-hidden-size 32 --seq-length 30
        --use-grouped-gemm-for-shared-expert
        --ckpt-format torch --save {tmp_path} --load {tmp_path} --save-interval 2"""
    output = pretrain(flags, tp=2)
    assert "stock's layers for use_grouped_gemm_for_shared_expert=True" in output
    stored = json.loads((tmp_path / "iter_0000002" / RECORD).read_text())["parameters"]
    assert "decoder.layers.self_attention.linear_qkv.weight" in stored
    go_back_to_step_2(tmp_path)
    assert third_step_and_validation(pretrain(flags, tp=2)) == third_step_and_validation(output)


def padded_vocabulary(folder):
    return stored_keys(folder)["output_layer.weight"].size[0]


@pytest.mark.long
def test_a_resumed_run_keeps_its_vocabulary(tmp_path):
    """Stock pads 1100 tokens to 1280 rows at TP 2, and to 1152 at TP 1 and TP 3."""
    flags = f"""{DIVIDING} --vocab-size 1100 --untie-embeddings-and-output-weights
        --load {tmp_path} --save-interval 2"""
    whole = third_step_and_validation(pretrain(f"{flags} --save {tmp_path}", tp=2))
    go_back_to_step_2(tmp_path)
    resumed = pretrain(f"{flags} --save {tmp_path}/resumed", tp=3)
    assert third_step_and_validation(resumed) == pytest.approx(whole, rel=2e-5)
    pretrain(f"{flags} --finetune --load {tmp_path}/resumed --save {tmp_path}/new")
    assert padded_vocabulary(tmp_path / "new/iter_0000004") == 1152


def test_a_builder_of_models_pads_to_the_saved_vocabulary(monkeypatch):
    from megatron.training.vocab_utils import calculate_padded_vocab_size

    assert calculate_padded_vocab_size(1100, 128, 3) == 1152
    monkeypatch.setattr(job, "saved_vocabulary", 1280)
    assert calculate_padded_vocab_size(1100, 128, 3) == 1280


def assert_refused_on_all_ranks(message, flags, **sizes):
    output = pretrain(flags, script=REPORT_REFUSAL, **sizes)
    refusals = re.findall(r"^REFUSED (.*)", output, re.MULTILINE)
    assert len(refusals) == math.prod(sizes.values()) and not logged(output), output
    assert all(re.search(message, each) for each in refusals), refusals


@pytest.mark.long
def test_per_rank_files_of_other_experts_or_another_spec_are_refused(tmp_path):
    flags = f"{EXPERTS} --ckpt-format torch --load {tmp_path} --save-interval 2 --no-load-optim"
    pretrain(f"{flags} --save {tmp_path} --expert-model-parallel-size 4", dp=4)
    go_back_to_step_2(tmp_path)
    message = r"--expert-model-parallel-size 4 \(now 2\).*--ckpt-convert-format torch_dist"
    assert_refused_on_all_ranks(message, f"{flags} --expert-model-parallel-size 2", dp=2)
    flags += " --expert-model-parallel-size 4 --transformer-impl local --finetune"
    assert_refused_on_all_ranks(r"lacks \S+input_layernorm.*--transformer-impl", flags, dp=4)


@pytest.mark.long
def test_per_rank_files_of_other_stages_are_refused(tmp_path):
    flags = f"--num-layers 4 --ckpt-format torch --load {tmp_path} --save-interval 4"
    pretrain(f"{flags} --save {tmp_path}", pp=2)
    flags += " --finetune --decoder-first-pipeline-num-layers 1"
    assert_refused_on_all_ranks("other numbers of layers", flags, pp=2)


@pytest.mark.long
def test_stocks_default_format_resumes_at_another_size_with_no_flag(tmp_path):
    flags = f"{DIVIDING} --use-distributed-optimizer --load {tmp_path} --save-interval 2"
    whole = third_step_and_validation(pretrain(f"{flags} --save {tmp_path}", tp=2))
    assert any(".gbuf_idx_" in key for key in stored_keys(tmp_path / "iter_0000002"))
    go_back_to_step_2(tmp_path)
    assert third_step_and_validation(pretrain(flags, tp=4)) == pytest.approx(whole, rel=2e-5)
    message = r"--use-distributed-optimizer True \(now False\).* --no-load-optim"
    assert_refused_on_all_ranks(message, flags.replace("--use-distributed-optimizer", ""), tp=1)


def stored_keys(folder):
    return read_metadata(folder).state_dict_metadata


@pytest.mark.history
@pytest.mark.long
@pytest.mark.parametrize(
    "kind",
    [
        "--no-dist-ckpt-optim-fully-reshardable --make-vocab-size-divisible-by 1 --vocab-size 301",
        # A new run of this gets stock's layers, whose ranks share a KV group in another way.
        f"--ckpt-format torch {DIVIDING} --num-query-groups 1 --use-flash-attn",
    ],
    ids=["the vocabulary's former cut", "the former choice of layers"],
)
def test_per_rank_files_of_the_last_release_resume(kind, tmp_path):
    path = f"{releases.unpack('0.2.0', tmp_path)}:{os.environ.get('PYTHONPATH', '')}".rstrip(":")
    flags = f"{kind} --use-distributed-optimizer --load {tmp_path} --save-interval 2"
    former = {"torchrun": True, "PYTHONPATH": path, "PYTHONSAFEPATH": "1"}
    whole = third_step_and_validation(pretrain(f"{flags} --save {tmp_path}", tp=2, **former))
    assert json.loads((tmp_path / "iter_0000002" / RECORD).read_text())["layout_version"] == 1
    go_back_to_step_2(tmp_path)
    resumed = pretrain(flags, tp=2)
    assert "at iteration 2" in resumed
    assert third_step_and_validation(resumed) == pytest.approx(whole, rel=2e-5)


def one_step_of_an_import(source, tmp_path):
    """At a rate of zero, on a text that is one byte over and over."""
    (tmp_path / "text").write_text("A" * 99)
    return f"""{" ".join(import_hf(source, tmp_path / "imported"))}
        --save {tmp_path}/run --save-interval 1 --text-file {tmp_path}/text --seq-length 23
        --tokenizer-type NullTokenizer --vocab-size 100 --micro-batch-size 1 --train-iters 1 --lr 0
        --log-interval 1 --num-workers 0 --eval-iters 0 --eval-interval 9"""


@pytest.mark.parametrize("name", [pytest.param("gemma", marks=pytest.mark.long), "bloom"])
def test_an_import_trains_with_its_printed_flags_and_exports(name, tmp_path):
    source = save_tiny(name, tmp_path / "source")
    flags = one_step_of_an_import(source, tmp_path)
    flags += (
        f" --pretrained-checkpoint {tmp_path}/imported --load {tmp_path}/run --sequence-parallel"
    )
    loss, *_ = logged(pretrain(flags, tp=2, bare=True))
    expected = -logits_of(source, torch.full((1, 23), 65)).log_softmax(-1)[..., 65].mean()
    assert loss == pytest.approx(expected.item(), rel=2e-5)
    export_hf(tmp_path / "run", tmp_path / "exported")
    assert_same_bits(tmp_path / "exported", source)

    config = tmp_path / "run/huggingface/config.json"
    epsilon = {"gemma": "rms_norm_eps", "bloom": "layer_norm_epsilon"}[name]
    edit(config, **{epsilon: 0.25})
    with pytest.raises(ValueError, match=r"was trained with --norm-epsilon .*not 0\.25"):
        export_hf(tmp_path / "run", tmp_path / "refused")


def mean_loss_of(folder, text):
    ids = torch.tensor([list(text)])
    return torch.nn.functional.cross_entropy(logits_of(folder, ids[:, :-1])[0], ids[0, 1:]).item()


@pytest.mark.parametrize(
    "name",
    [
        "gemma2",
        "moonlight",
        *(pytest.param(each, marks=pytest.mark.long) for each in ("gemma3", "glm4", "gpt_oss")),
    ],
)
def test_the_printed_flags_give_the_loss_of_transformers(name, tmp_path):
    source = save_tiny(name, tmp_path / "source")
    flags = f"{one_step_of_an_import(source, tmp_path)} --load {tmp_path}/imported"
    (tmp_path / "text").write_text("AB")
    flags += " --sequence-parallel --moe-router-bias-update-rate 0"
    loss, *_ = logged(pretrain(flags, tp=2, bare=True))
    assert loss in [pytest.approx(mean_loss_of(source, each * 12), 2e-5) for each in (b"AB", b"BA")]
    export_hf(tmp_path / "run", tmp_path / "exported")
    assert_same_bits(tmp_path / "exported", source)


@pytest.mark.long
def test_a_checkpoints_flags_are_restored_or_named(tmp_path):
    source = save_tiny("gemma2", tmp_path / "source")
    flags = one_step_of_an_import(source, tmp_path)
    loss, *_ = logged(pretrain(f"{flags} --load {tmp_path}/imported", tp=1, bare=True))
    ours = r"--(tanh-gelu|scale-embedding|output-norms|(softmax-scale|\S+-softcapping) \S+)"
    again = f"{re.sub(ours, '', flags)} --load {tmp_path}/run --use-checkpoint-args --finetune"
    output = pretrain(again, tp=1, bare=True)
    assert logged(output)[0] == loss and "does not restore" not in output
    output = pretrain(re.sub(r"--norm-epsilon \S+", "", again), tp=1, bare=True)
    assert "trained with --norm-epsilon (1e-06), which --use-checkpoint-args does not" in output


@pytest.mark.long
@pytest.mark.parametrize("name", ["qwen3_moe", "deepseek_v3"])
def test_experts_train_resume_at_another_size_and_export(name, tmp_path):
    source = save_tiny(name, tmp_path / "source")
    flags = f"""{one_step_of_an_import(source, tmp_path)} --lr 1e-2 --train-iters 4
        --sequence-parallel --expert-tensor-parallel-size 1 --lr-decay-style constant
        --pretrained-checkpoint {tmp_path}/imported --load {tmp_path}/run"""
    (tmp_path / "text").write_text("AB")
    losses = logged(pretrain(f"{flags} --expert-model-parallel-size 2", tp=2, bare=True))
    go_back_to_step_2(tmp_path / "run")
    resumed = logged(pretrain(f"{flags} --expert-model-parallel-size 3", tp=3, bare=True))
    assert resumed[0] == pytest.approx(losses[2], rel=2e-5)
    export_hf(tmp_path / "run/iter_0000003", tmp_path / "exported")
    for folder, loss in ((source, losses[0]), (tmp_path / "exported", losses[3])):
        expected = [mean_loss_of(folder, each * 12) for each in (b"AB", b"BA")]
        assert loss in [pytest.approx(each, 2e-5) for each in expected]
    assert losses[3] < 0.8 * losses[0]


@pytest.mark.long
def test_a_second_import_is_refused_before_its_first_step(tmp_path):
    source = save_tiny("qwen2", tmp_path / "source")
    (source / "tokenizer.json").write_text("first")
    flags = one_step_of_an_import(source, tmp_path)
    pretrain(f"{flags} --load {tmp_path}/imported", bare=True)
    (source / "tokenizer.json").write_text("second")
    import_hf(source, tmp_path / "second")
    output = pretrain(f"{flags} --load {tmp_path}/second", bare=True, code=1)
    assert "holds a run with another config or tokenizer" in output
    assert logged(output) == []


@pytest.mark.long
def test_a_run_with_flags_that_transformers_lacks_is_not_exported(tmp_path):
    flags = one_step_of_an_import(save_tiny("qwen2", tmp_path / "source"), tmp_path)
    flags += " --rotary-seq-len-interpolation-factor 4 --no-rope-freq 2 --softmax-type off-by-one"
    pretrain(f"{flags} --load {tmp_path}/imported", bare=True)
    with pytest.raises(ValueError, match=r"--softmax-type.*--rotary-seq-len-inter.*--no-rope-freq"):
        export_hf(tmp_path / "run", tmp_path / "exported")
