"""`import-hf` and `export-hf`: bad input is named, and nothing is lost."""

import json
import os
import resource
import signal
import subprocess
from argparse import Namespace

import pytest
import torch
from safetensors.torch import load_file, save_file

from benchmarks.memory import LiveTensors
from mindspeed_tp.checkpoint import export_hf, import_hf
from mindspeed_tp.cli import main
from tests_extend.hf_models import assert_same_bits, save_tiny, tensors_in
from tests_extend.programs import CLI

INDEX = "model.safetensors.index.json"


@pytest.fixture
def source(tmp_path):
    return save_tiny("qwen2", tmp_path / "source", torch.bfloat16, max_shard_size="20KB")


@pytest.fixture
def fails(capsys, tmp_path):
    def check(message, *arguments):
        before = set(tmp_path.iterdir())
        assert main(list(map(str, arguments))) == 2
        assert message in capsys.readouterr().err
        assert set(tmp_path.iterdir()) == before

    return check


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def test_round_trip_by_command(source, tmp_path, capsys):
    assert main(["import-hf", str(source), str(tmp_path / "a")]) == 0
    flags = capsys.readouterr().out
    assert "--num-query-groups 3 --padded-vocab-size 101" in flags
    assert flags == (tmp_path / "a/megatron_flags.txt").read_text()
    assert main(["export-hf", str(tmp_path / "a"), str(tmp_path / "b")]) == 0
    assert_same_bits(tmp_path / "b", source)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "mamba", "architectures": ["MambaForCausalLM"]}, "MambaForCausalLM"),
        ({"architectures": ["Qwen2ForSequenceClassification"]}, "Qwen2ForSequenceClassification"),
        ({"logit_scale": 2}, "logit_scale"),
        ({"auto_map": {"AutoModel": "theirs.Model"}}, "auto_map"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"use_sliding_window": True}, "use_sliding_window=True"),
        ({"hidden_act": "relu"}, "hidden_act='relu'"),
        ({"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4}}, "linear"),
        ({"intermediate_size": 54}, "down_proj.weight is (36, 53), not (36, 54)"),
        ({"tie_word_embeddings": True}, "differs from the embedding"),
    ],
)
def test_configs_that_would_be_misread(source, tmp_path, fails, change, message):
    edit(source / "config.json", **change)
    fails(message, "import-hf", source, tmp_path / "out")


def test_damaged_sources(source, tmp_path, fails):
    command, shard = ("import-hf", source, tmp_path / "out"), min(source.glob("*.safetensors"))
    save_file(load_file(shard) | {"model.extra": torch.ones(1)}, shard)
    fails("model.extra is (1,), not absent", *command)
    os.truncate(shard, shard.stat().st_size - 1)
    fails(f"{shard.name} is truncated", *command)
    shard.unlink()
    fails(f"{shard.name} is missing", *command)
    for outside in ("../x.safetensors", str(tmp_path / "x.safetensors"), "pytorch_model.bin"):
        edit(source / INDEX, weight_map={"lm_head.weight": outside})
        fails("not in its folder", *command)
    (source / INDEX).unlink()
    fails("Pickled weights (.bin) are not read", *command)


def test_damaged_checkpoints(source, tmp_path, fails):
    import_hf(source, tmp_path / "a")
    command = ("export-hf", tmp_path / "a", tmp_path / "out")
    fails("is not a size", *command, "--max-shard-size", "large")
    fails("does not fit", *command, "--like", save_tiny("qwen3", tmp_path / "other"))
    file = max((tmp_path / "a/release").glob("*.distcp"), key=os.path.getsize)
    os.truncate(file, 10)
    fails(f"{file.name} is truncated", *command)
    file.unlink()
    fails(f"{file.name} is missing", *command)
    fails("no .metadata", "export-hf", source, tmp_path / "out")


def test_nothing_is_overwritten_unasked(source, tmp_path, fails):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/mine").touch()
    fails("--overwrite", "import-hf", source, tmp_path / "out")
    fails("in use", "import-hf", source, source, "--overwrite")
    assert (tmp_path / "out/mine").exists()
    import_hf(source, tmp_path / "out", overwrite=True)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "source"]
    assert not (tmp_path / "out/mine").exists()


@pytest.mark.parametrize("command", ["import-hf", "export-hf"])
def test_a_disk_that_takes_no_more_keeps_the_old_output(source, tmp_path, command):
    import_hf(source, tmp_path / "a")
    (tmp_path / "out").mkdir()
    (tmp_path / "out/mine").touch()

    def limit_files():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))

    given = source if command == "import-hf" else tmp_path / "a"
    arguments = [*CLI, command, given, tmp_path / "out", "--overwrite"]
    result = subprocess.run(
        arguments, preexec_fn=limit_files, capture_output=True, text=True, check=False
    )
    assert (result.returncode, "out was not written" in result.stderr) == (2, True), result.stderr
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "out", "source"]
    assert (tmp_path / "out/mine").exists()


def test_conversions_hold_a_shard_and_not_the_model(tmp_path):
    source = save_tiny("qwen2", tmp_path / "source", num_hidden_layers=40)
    sizes = [tensor.nbytes for tensor in tensors_in(source).values()]
    with LiveTensors() as memory:
        import_hf(source, tmp_path / "a")
        assert memory.peak < 6 * max(sizes) < sum(sizes) / 20
        export_hf(tmp_path / "a", tmp_path / "b", max_shard_size=100_000)
        assert memory.peak < 100_000 + 6 * max(sizes)


def test_an_export_drops_no_real_rows(source, tmp_path, fails):
    import_hf(source, tmp_path / "a")
    edit(tmp_path / "a/huggingface/config.json", vocab_size=67)
    fails("word_embeddings.weight is (101,", "export-hf", tmp_path / "a", tmp_path / "b")


def test_an_export_of_nothing(tmp_path, fails):
    fails("There is no folder", "export-hf", tmp_path / "a", tmp_path / "b")


def test_an_export_matches_the_flags_of_its_run(source, tmp_path, fails):
    import_hf(source, tmp_path / "a")
    torch.save({"args": Namespace(rotary_base=77)}, tmp_path / "a/release/common.pt")
    fails("rotary_base=77, not", "export-hf", tmp_path / "a", tmp_path / "b")


def test_a_named_config_and_further_chat_templates_are_kept(source, tmp_path):
    (source / "other.json").write_text((source / "config.json").read_text())
    edit(source / "other.json", rms_norm_eps=0.25)
    (source / "additional_chat_templates").mkdir()
    (source / "additional_chat_templates/tools.jinja").write_text("text")
    import_hf(source / "other.json", tmp_path / "a")
    export_hf(tmp_path / "a", tmp_path / "b")
    assert json.loads((tmp_path / "b/config.json").read_text())["rms_norm_eps"] == 0.25
    assert (tmp_path / "b/additional_chat_templates/tools.jinja").read_text() == "text"
