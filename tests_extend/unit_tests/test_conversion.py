"""`import-hf` and `export-hf`: bad input is named, and nothing is lost."""

import json
import os
import re
import resource
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from safetensors.torch import load_file, save_file
from torch.utils.serialization import config as serialization_config
from tqdm import tqdm

from benchmarks.memory import LiveTensors
from mindspeed_tp.checkpoint import export_hf, import_hf
from mindspeed_tp.cli import main
from mindspeed_tp.hf import hf_files
from tests_extend.harness.hf_models import assert_same_bits, edit, save_tiny, tensors_in
from tests_extend.harness.programs import CLI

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
        ({"auto_map": {"AutoModel": "theirs.Model"}}, "auto_map"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"layer_types": ["chunked_attention"] * 2}, "layer_types"),
        ({"hidden_act": "relu"}, "hidden_act='relu'"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "dynamic"),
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


@pytest.mark.parametrize("damage", [bytes(8192), b"\xff"], ids=["8 KiB of zeros", "one byte"])
def test_damage_inside_a_checkpoints_file(tmp_path, fails, damage):
    import_hf(save_tiny("qwen2", tmp_path / "source", vocab_size=1001), tmp_path / "a")
    file = max((tmp_path / "a/release").glob("*.distcp"), key=os.path.getsize)
    whole = file.read_bytes()
    for start in (len(whole) // 2, 0, len(whole) - 22):  # among the values, the header, the index
        file.write_bytes(whole[:start] + damage + whole[start + len(damage) :])
        fails(f"{file.name} is damaged", "export-hf", tmp_path / "a", tmp_path / "out")


def test_damage_among_a_checkpoints_flags(source, tmp_path, fails):
    import_hf(source, tmp_path / "a")
    file = tmp_path / "a/release/common.pt"
    file.write_bytes(file.read_bytes().replace(b"iteration", b"iteratiom"))
    fails("common.pt is damaged", "export-hf", tmp_path / "a", tmp_path / "out")


def test_a_checkpoint_that_was_saved_without_checksums(source, tmp_path):
    with serialization_config.patch({"save.compute_crc32": False}):
        import_hf(source, tmp_path / "a")
    export_hf(tmp_path / "a", tmp_path / "b")
    assert_same_bits(tmp_path / "b", source)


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
@pytest.mark.long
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
    assert os.listdir(tmp_path / "out") == ["mine"]


@pytest.mark.parametrize(
    ("name", "changes"),
    [("qwen2", {"num_hidden_layers": 40}), ("qwen3_moe", {"num_experts": 150, "fused": True})],
)
def test_conversions_hold_neither_the_model_nor_a_layers_experts(name, changes, tmp_path, capsys):
    source = save_tiny(name, tmp_path / "source", **changes)
    sizes = {name: tensor.nbytes for name, tensor in tensors_in(source).items()}
    largest = max(size for name, size in sizes.items() if ".experts." not in name)
    with LiveTensors() as memory:
        import_hf(source, tmp_path / "a")
        export_hf(tmp_path / "a", tmp_path / "b")
    assert memory.peak < 6 * largest < sum(sizes.values()) / 15
    total, shown = tqdm.format_sizeof(sum(sizes.values())), capsys.readouterr().err
    for title in ("Importing", "Exporting"):
        assert re.search(f"{title}: 100%.* {total}/{total} .*B/s", shown)


def test_an_export_drops_no_real_rows(source, tmp_path, fails):
    import_hf(source, tmp_path / "a")
    edit(tmp_path / "a/huggingface/config.json", vocab_size=67)
    fails("word_embeddings.weight is (101,", "export-hf", tmp_path / "a", tmp_path / "b")


def test_an_export_of_nothing(tmp_path, fails):
    fails("There is no folder", "export-hf", tmp_path / "a", tmp_path / "b")


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_an_export_drops_no_tensor_of_the_model(source, tmp_path, fails, caplog):
    import_hf(source, tmp_path / "a")
    stored = dcp.FileSystemReader(tmp_path / "a/release").read_metadata().state_dict_metadata
    state = {key: torch.zeros(each.size) for key, each in stored.items() if hasattr(each, "size")}
    state["chained_0.optimizer.state.exp_avg.output_layer.weight"] = torch.ones(3)
    dcp.save(state, checkpoint_id=tmp_path / "a/with optimizer", no_dist=True)
    export_hf(tmp_path / "a/with optimizer", tmp_path / "b")
    assert tensors_in(tmp_path / "b").keys() == tensors_in(source).keys()

    state["value_head.weight"] = torch.ones(1, 36)
    dcp.save(state, checkpoint_id=tmp_path / "a/with head", no_dist=True)
    assert "GPTModel" not in caplog.text
    export_hf(tmp_path / "a/with head", tmp_path / "c")
    assert tensors_in(tmp_path / "c").keys() == tensors_in(source).keys()
    assert "not part of GPTModel: value_head.weight." in caplog.text

    state["decoder.adapter.weight"] = torch.ones(1, 36)
    dcp.save(state, checkpoint_id=tmp_path / "a/adapted", no_dist=True)
    fails("decoder.adapter.weight is (1, 36)", "export-hf", tmp_path / "a/adapted", tmp_path / "d")


def test_like_reads_the_file_that_it_names(source, tmp_path):
    import_hf(source, tmp_path / "a")
    long = shutil.copy(source / "config.json", source / "config_long.json")
    edit(long, max_position_embeddings=4096)
    export_hf(tmp_path / "a", tmp_path / "b", like=long)
    assert transformers.AutoConfig.from_pretrained(tmp_path / "b").max_position_embeddings == 4096


def names_of_transformers_vocabularies():
    code = Path(transformers.__file__).parent.glob("models/*/tokenization_*.py")
    text = "".join(file.read_text(encoding="utf-8") for file in code)
    tables = " ".join(re.findall(r"VOCAB_FILES_NAMES = \{[^}]*", text))
    return set(re.findall(r'"([\w.-]+\.\w+)"', tables))


def test_every_kind_of_tokenizer_is_kept_and_no_code(source, tmp_path):
    kept = names_of_transformers_vocabularies()
    assert {"vocab.txt", "spiece.model"} <= kept
    kept |= {"tekken.json", "qwen.tiktoken", "tiktoken.model", "tokenizer.model.v3"}
    code = {"tokenization_theirs.py", "tokenizer.py", "tokenizer.model.v3.py", "tokenizer.pkl"}
    for name in kept | code:
        (source / name).write_text(name)
    import_hf(source, tmp_path / "a")
    export_hf(tmp_path / "a", tmp_path / "b")
    assert {name for name in kept | code if (tmp_path / "b" / name).exists()} == kept
    assert all((tmp_path / "b" / name).read_text() == name for name in kept)


@pytest.mark.hub
def test_a_vocabulary_is_fetched_from_the_hub():
    try:
        folder = hf_files.locate("google-t5/t5-small", weights=False)
    except (ValueError, OSError) as error:
        pytest.skip(f"the hub cannot be reached: {error}")
    assert (folder / "spiece.model").is_file()


def test_a_named_config_and_further_chat_templates_are_kept(source, tmp_path):
    (source / "other.json").write_text((source / "config.json").read_text())
    edit(source / "other.json", rms_norm_eps=0.25)
    (source / "additional_chat_templates").mkdir()
    (source / "additional_chat_templates/tools.jinja").write_text("text")
    import_hf(source / "other.json", tmp_path / "a")
    export_hf(tmp_path / "a", tmp_path / "b")
    assert json.loads((tmp_path / "b/config.json").read_text())["rms_norm_eps"] == 0.25
    assert (tmp_path / "b/additional_chat_templates/tools.jinja").read_text() == "text"


def test_a_tokenizer_that_is_a_dead_link(source, tmp_path, fails):
    (source / "tokenizer.json").symlink_to("gone")
    fails("tokenizer.json is a broken link", "import-hf", source, tmp_path / "out")
