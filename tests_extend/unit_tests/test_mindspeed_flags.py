"""The table of MindSpeed's flags, through Megatron's own parser."""

import sys
from argparse import Namespace
from collections import Counter

import pytest

from mindspeed_tp import UnsupportedError
from mindspeed_tp.hf.model import Source
from mindspeed_tp.mindspeed_flags import table
from mindspeed_tp_patches.policy.job import job
from tests_extend.harness import hf_models
from tests_extend.harness.launch_scripts import FLAGS, needs_training

pytestmark = [needs_training, pytest.mark.training]
ACCEPTED = f"{table.SAME_MATHS} {table.SAVED_MEMORY}".split()
MAPPED = " ".join(each.names for each in table.MAPPED).split()
REFUSED = " ".join(table.REFUSED.values()).split()
PIPELINE = "--pipeline-model-parallel-size 2"
EXPERTS = "--num-experts 4 --moe-ffn-hidden-size 10"


@pytest.fixture
def parse(monkeypatch):
    from megatron.training.arguments import parse_args

    monkeypatch.setattr(job, "of_mindspeed", {})

    def parsed(flags, **options):
        monkeypatch.setattr(sys, "argv", ["train.py", *f"{FLAGS} {flags}".split()])
        return vars(parse_args(**options))

    return parsed


def as_flags(entries):
    """Of the entries for one flag, the last counts."""
    given = (f"{entry}1" if entry.endswith("=") else entry for entry in entries)
    return " ".join(f"--{entry.replace('=', ' ')}" for entry in given)


def test_each_entry_stands_once():
    assert [entry for entry, n in Counter(ACCEPTED + MAPPED + REFUSED).items() if n > 1] == []


def test_idle_flags_change_nothing_and_are_named(parse, caplog):
    own = {"use-custom-fsdp", "keep-fp8-transpose-cache-when-using-custom-fsdp"}
    assert parse(as_flags(set(ACCEPTED) - own)) == parse("")
    (record,) = caplog.records
    same, saved = record.message.split("WARNING", 1)
    assert "--use-ascend-mc2" in same and "--use-ascend-mc2" not in saved
    assert "--reuse-fp32-param" in saved


def test_all_refusals_come_at_once(parse):
    entries = [entry for entry in REFUSED if "=" not in entry and not entry.startswith("muon")]
    with pytest.raises(UnsupportedError) as refusal:
        parse(as_flags(entries))
    named = str(refusal.value).replace(",", " ").replace(":", " ").split()
    known_to_megatron = {f"--{name.replace('_', '-')}" for name in parse("")}
    assert {f"--{entry}" for entry in entries} - known_to_megatron <= set(named)


@pytest.mark.parametrize(
    ("theirs", "megatrons"),
    [
        ("--sliding-window 5", "--window-size 5,0"),
        ("--qk-rope-head-dim=4 --qk-nope-head-dim 6", "--qk-pos-emb-head-dim 4 --qk-head-dim 6"),
        ("--partial-rotary-factor 0.0", ""),
        ("--position-embedding-type alibi", "--position-embedding-type none --alibi"),
        (
            "--tokenizer-type PretrainedFromHF --tokenizer-name-or-path $HOME/a;b",
            "--tokenizer-type HuggingFaceTokenizer --tokenizer-model $HOME/a;b",
        ),
        (
            "--rope-scaling-type llama3 --rope-scaling-factor 32 --low-freq-factor 1 "
            "--high-freq-factor 4 --original-max-position-embeddings 4096",
            "--rope-scaling-factor 32 --llama3-rope 32 1 4 4096",
        ),
        (
            f"{EXPERTS} --n-shared-experts 2",
            f"{EXPERTS} --moe-shared-expert-intermediate-size 20",
        ),
        (
            f"{EXPERTS} --tensor-model-parallel-size 2 --moe-tp-extend-ep",
            f"{EXPERTS} --tensor-model-parallel-size 2 --expert-model-parallel-size 2 "
            "--expert-tensor-parallel-size 1",
        ),
        (
            f"{EXPERTS} --moe-router-load-balancing-type softmax_topk",
            f"{EXPERTS} --moe-router-load-balancing-type none --moe-router-pre-softmax",
        ),
        (
            f"{EXPERTS} --moe-router-load-balancing-type softmax_topk --norm-topk-prob",
            f"{EXPERTS} --moe-router-load-balancing-type none",
        ),
        (
            f"{EXPERTS} --num-layers 4 --first-k-dense-replace 1 --noop-layers 2",
            f"{EXPERTS} --num-layers 3 --moe-layer-freq [0,1,1]",
        ),
        (
            f"{PIPELINE} --num-layers 5 --num-layer-list 2,3",
            f"{PIPELINE} --num-layers 5 --pipeline-model-parallel-layout Ett|tttL",
        ),
        (
            f"{PIPELINE} --num-layers 8 --num-layers-per-virtual-pipeline-stage 2 "
            "--noop-layers 0,7",
            f"{PIPELINE} --num-layers 6 --pipeline-model-parallel-layout Et|tt|tt|tL",
        ),
        (
            f"{PIPELINE} --num-layers 5 --pipeline-num-transformer-layers [[0,1],[2*2]]",
            f"{PIPELINE} --num-layers 5 --pipeline-model-parallel-layout E|tt|t|ttL",
        ),
        ("--data-path prefix --handler-name GeneralPretrainHandler", "--data-path prefix"),
    ],
    ids=lambda flags: flags.split("--")[-1],
)
def test_a_mapped_flag_is_megatrons(parse, theirs, megatrons):
    assert parse(theirs) == parse(megatrons)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (f"--data-path {__file__} --handler-name X", "preprocess_data.py"),
        ("--pre-tockens 30", "For a window, use --window-size"),
        (f"{PIPELINE} --num-layer-list 1,2", "2 numbers, one for each stage, that add up to 2"),
        ("--noop-layers 2", "from 0 to 1"),
        ("--sliding-window wide", "a whole number"),
        ("--use-ascend-mc2 False", "takes no value, but 'False' follows"),
        ("--tp-x 2 -num-layers 4", "takes one value, but '2 -num-layers 4' follows"),
        ("--n-group 2 --moe-router-num-groups 4", "contradicts --moe-router-num-groups 4"),
        ("--noop-layers 0 --pipeline-model-parallel-size 0", "at least one stage"),
        ("--tokenizer-type PretrainedFromHF", "--tokenizer-name-or-path"),
        ("--rope-scaling-type yarn", "--rope-scaling-type yarn: Megatron's RoPE scaling differs"),
        ("--enable-hf2mg-convert --load nowhere", "with its config.json"),
    ],
    ids=lambda text: text.split("--")[-1],
)
def test_a_flag_that_cannot_hold_is_refused(parse, flags, message):
    with pytest.raises(UnsupportedError, match=message):
        parse(flags)


def test_a_scripts_own_flag_keeps_its_meaning(parse):
    def add_flags(parser):
        parser.add_argument("--sliding-window")
        parser.add_argument("--task")
        return parser

    found = parse("--sliding-window 5 --task x --use-ascend-mc2", extra_args_provider=add_flags)
    assert (found["sliding_window"], found["task"], found["window_size"]) == ("5", "x", None)


def test_flags_for_another_parser_are_left_alone(parse):
    assert parse("--sliding-window 5 --task x", ignore_unknown_args=True) == parse("")


def test_megatrons_early_look_passes_mindspeeds_choices(parse, monkeypatch):
    from megatron.training.inprocess_restart import maybe_wrap_for_inprocess_restart

    line = ["train.py", "--tokenizer-type", "PretrainedFromHF"]
    monkeypatch.setattr(sys, "argv", list(line))
    assert maybe_wrap_for_inprocess_restart(print) == (print, None)
    assert sys.argv == line


@pytest.fixture
def qwen3(tmp_path):
    """The flags that load a tiny model, with those that describe it."""
    folder = hf_models.save_tiny("qwen3", tmp_path / "model")
    flags = " ".join(Source(folder).mapping.architecture.flags())
    return f"{flags} --load {folder} --save {tmp_path}"


@pytest.mark.parametrize(
    ("flags", "needed"),
    [
        ("--gelu-tanh --input-embeds-norm", "no --tanh-gelu, no --scale-embedding"),
        ("--position-embedding-type alibi", "no --alibi, --position-embedding-type rope"),
    ],
)
def test_another_model_than_the_imported_one_is_refused(parse, qwen3, flags, needed):
    with pytest.raises(UnsupportedError, match=f"needs {needed}"):
        parse(f"{qwen3} {flags}")


def test_an_import_warns_of_other_settings_and_of_an_earlier_run(parse, qwen3, tmp_path, caplog):
    parse(f"{qwen3} --enable-hf2mg-convert")
    assert "WARNING:" not in caplog.text
    (tmp_path / "latest_checkpointed_iteration.txt").write_text("2")
    parse(f"{qwen3} --sliding-window 4")
    assert "trained with no --window-size" in caplog.text and "will overwrite" in caplog.text


def test_hugging_face_weights_are_never_passed_over_in_silence(parse, qwen3, tmp_path, caplog):
    assert parse(qwen3)["load"] == str(tmp_path / "model")
    assert "add --enable-hf2mg-convert" in caplog.text
    (tmp_path / "model/model.safetensors").rename(tmp_path / "model/pytorch_model.bin")
    with pytest.raises(UnsupportedError, match="safetensors"):
        parse(f"{qwen3} --use-ascend-mc2")


@pytest.mark.parametrize(
    ("flags", "hint"),
    [
        ("--no-create-attention-mask-in-dataloader", "Leave out --no-create"),
        # Uneven shards refuse `--test-mode`, and with it our attention.
        ("--num-layers 3 --pipeline-model-parallel-size 3 --test-mode", "on middle pipeline"),
    ],
)
def test_documents_that_would_mix_bring_a_warning(parse, monkeypatch, caplog, flags, hint):
    from megatron.training.arguments import validate_args

    monkeypatch.setenv("WORLD_SIZE", "3")
    for name, value in vars(job).items():
        monkeypatch.setattr(job, name, value)
    local = "--transformer-impl local --global-batch-size 6 --reset-attention-mask"
    validate_args(Namespace(**parse(f"{local} {flags}")))
    assert hint in caplog.text
