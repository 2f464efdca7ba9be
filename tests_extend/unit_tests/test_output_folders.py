"""Where a conversion may write: it deletes nothing that it reads, and mixes no two models."""

import shutil
import subprocess
from pathlib import Path

import pytest

from mindspeed_tp.checkpoint import export_hf, import_hf, template_folder
from mindspeed_tp.checkpoint.folders import new_folder
from tests_extend.harness.hf_models import assert_same_bits, edit, save_tiny
from tests_extend.harness.programs import CLI, python, run

UNSHARE = ("unshare", "--map-root-user", "--mount")


@pytest.fixture(autouse=True)
def model_and_its_import(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_tiny("qwen2", Path("source"), max_shard_size="40KB")
    Path("source/tokenizer.json").write_text("first")
    import_hf("source", "run")
    Path("out").mkdir()


def move_into_out(pattern):
    """Leaves a relative link behind, as the hub's cache does for each file of a snapshot."""
    path = min(Path().glob(pattern))
    path.rename("out/moved")
    path.symlink_to("../" * (len(path.parts) - 1) + "out/moved")
    return path


@pytest.mark.parametrize(
    "read",
    ["source", "source/*.safetensors", "source/*.index.json", "*/config.json", "source/tok*"],
)
def test_an_import_deletes_nothing_that_its_links_lead_to(read):
    link = move_into_out(read)
    with pytest.raises(ValueError, match="in use"):
        import_hf("source", "out", overwrite=True)
    assert link.exists()


@pytest.mark.parametrize(
    "read",
    [
        "run",
        "run/latest*",
        "run/release",
        "run/release/*.distcp",
        "run/release/.metadata",
        "run/release/common.pt",
        "run/huggingface",
        "run/huggingface/*naming.json",
        "run/huggingface/tokenizer.json",
    ],
)
def test_an_export_deletes_nothing_that_its_links_lead_to(read):
    link = move_into_out(read)
    with pytest.raises(ValueError, match="in use"):
        export_hf("run", "out", like="run/huggingface", overwrite=True)
    assert link.exists()


def test_a_named_config_is_not_deleted():
    shutil.copy("source/config.json", "source/long.json")
    link = move_into_out("source/long.json")
    with pytest.raises(ValueError, match="in use"):
        import_hf(link, "out", overwrite=True)
    with pytest.raises(ValueError, match="in use"):
        export_hf("run", "out", like=link, overwrite=True)


@pytest.mark.parametrize("read", ["source", "source/*.safetensors"])
def test_the_middle_of_a_chain_of_links_is_not_deleted(read):
    link = move_into_out(read)
    Path("out/moved").rename("elsewhere")
    Path("out/moved").symlink_to("../elsewhere")
    with pytest.raises(ValueError, match="in use"):
        import_hf("source", "out", overwrite=True)
    assert link.exists()


def test_links_from_the_output_to_the_input_may_go():
    Path("out/folder").symlink_to("../source")
    Path("out/config.json").symlink_to("../source/config.json")
    export_hf("run", "out", like="source", overwrite=True)
    assert not Path("out/folder").exists()
    assert not Path("out/config.json").is_symlink()
    assert_same_bits(Path("out"), Path("source"))


def in_own_mounts(script, code=0):
    """The script has the command in "$@"."""
    probe = (*UNSHARE, "mount", "--bind", "source", "out")
    if not shutil.which("unshare") or subprocess.run(probe, check=False).returncode:
        pytest.skip("this user cannot mount")
    return run(*UNSHARE, "sh", "-ec", script, "sh", *CLI, code=code)


@pytest.mark.mounts
@pytest.mark.long
def test_a_mount_point_in_a_read_only_folder_is_written_and_overwritten():
    in_own_mounts("""
        mount -t tmpfs none out; mkdir out/disk; mount -t tmpfs none out/disk
        mount -o remount,ro out; mkdir out/disk/lost+found
        "$@" import-hf source out/disk; cp -r out/disk imported
        "$@" export-hf imported out/disk --overwrite; cp -r out/disk exported
    """)
    assert_same_bits(Path("exported"), Path("source"))
    folders = [path.name for path in Path("exported").iterdir() if path.is_dir()]
    assert folders == ["lost+found"]


@pytest.mark.mounts
@pytest.mark.long
def test_a_second_mount_of_the_input_is_not_overwritten():
    output = in_own_mounts('mount --bind source out; "$@" import-hf source out --overwrite', code=2)
    assert "in use" in output


def test_what_a_killed_conversion_left_does_not_stop_the_next():
    killed = """
        import os
        from mindspeed_tp.checkpoint.folders import new_folder
        with new_folder("out", overwrite=False):
            os._exit(1)
    """
    python(killed, code=1)
    assert len(list(Path("out").glob("out.partial-*"))) == 1
    export_hf("run", "out")
    assert_same_bits(Path("out"), Path("source"))


def test_a_move_that_fails_brings_the_old_files_back():
    Path("out/lost+found/file").mkdir(parents=True)
    Path("out/mine").touch()
    with pytest.raises(OSError, match="lost"), new_folder("out", overwrite=True) as folder:
        (folder / "new").touch()
        (folder / "lost+found").touch()
    assert sorted(path.name for path in Path("out").iterdir()) == ["lost+found", "mine"]


def test_a_save_folder_takes_runs_of_one_import_only():
    save = Path("run")
    import_hf("source", "same")
    Path("source/tokenizer.json").write_text("second")
    import_hf("source", "other")
    for loaded in (save, Path("same")):
        template_folder.require_one_model(loaded, save)
    for loaded in (Path("other"), None):
        with pytest.raises(ValueError, match="another config or tokenizer"):
            template_folder.require_one_model(loaded, save)

    shutil.rmtree("run/huggingface")  # Now it is like a run from scratch.
    with pytest.raises(ValueError, match="another config or tokenizer"):
        template_folder.require_one_model(Path("other"), save)


def test_a_config_that_is_spaced_otherwise_is_the_same_import():
    import_hf("source", "same")
    shutil.copy("source/config.json", "run/huggingface")
    template_folder.require_one_model(Path("same"), Path("run"))
    edit(Path("run/huggingface/config.json"), rms_norm_eps=0.5)
    with pytest.raises(ValueError, match="another config or tokenizer"):
        template_folder.require_one_model(Path("same"), Path("run"))
