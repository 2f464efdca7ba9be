"""What was saved under TE's spec resumes with the same Adam moments, with TE or without."""

import inspect
import json
import os
import subprocess
import sys
import tarfile

import pytest
import torch
import torch.distributed.checkpoint as dcp

from mindspeed_tp.backends import current_backend
from mindspeed_tp.backends.libraries import has_te
from mindspeed_tp.checkpoint import export_hf, import_hf
from mindspeed_tp.checkpoint.pattern_folder import require_one_model
from mindspeed_tp.checkpoint.torch_dist import read_metadata
from tests_extend.harness import resume_program
from tests_extend.harness.hf_models import assert_same_bits, save_tiny
from tests_extend.harness.programs import ROOT, run

pytestmark = [
    pytest.mark.te,
    pytest.mark.parity,
    pytest.mark.skipif(not current_backend().is_host, reason="The program is for the CPU."),
]
FIRST_RELEASE = "5d15fd6"
FORMATS = resume_program.PLAIN + resume_program.SHARDED
JOBS = [
    *(f"latent-experts/{each}" for each in FORMATS),
    *(f"dense/{each}" for each in ("torch", "dp_reshardable")),
    *(f"dividing/{each}" for each in ("torch", "torch-sharded", "mixed")),
]
PATH = os.environ.get("PYTHONPATH", "").split(os.pathsep)
WITHOUT_TE = [each for each in PATH if "te_stand_in" not in each and "transformer-eng" not in each]


def launch(action, folder, path, jobs=JOBS):
    # As text, or each process that Megatron spawns to save would import the whole program again.
    program = sys.executable, "-P", "-c", inspect.getsource(resume_program)
    run(*program, action, folder, *jobs, PYTHONPATH=os.pathsep.join(filter(None, map(str, path))))


def tensors_in(folder):
    stored = read_metadata(folder).state_dict_metadata
    tensors = {
        key: torch.empty(entry.size, dtype=entry.properties.dtype)
        for key, entry in stored.items()
        if isinstance(entry, dcp.TensorStorageMetadata)
    }
    dcp.load(tensors, checkpoint_id=folder, no_dist=True)
    return tensors


def assert_resumed(folder):
    saved, resumed = tensors_in(folder / "saved"), tensors_in(folder / "resumed")
    assert saved.keys() == resumed.keys()
    assert sum("exp_avg_sq" in key and bool(saved[key].any()) for key in saved) >= 10
    for key in saved:
        assert torch.equal(saved[key], resumed[key]), f"{folder}: {key}"
    expected, found = (json.loads((folder / f"{n}.json").read_text()) for n in ("save", "resume"))
    assert found == pytest.approx(expected, rel=1e-2 if "bf16" in folder.name else 2e-5), folder


@pytest.fixture
def first_release(tmp_path):
    """A folder to put on the path."""
    archive, folder = tmp_path / "release.tar", tmp_path / "release"
    command = "git", "archive", "-o", archive, FIRST_RELEASE, "mindspeed_tp", "patches"
    if subprocess.run(command, cwd=ROOT, check=False).returncode:
        pytest.skip(f"This checkout lacks the commit {FIRST_RELEASE}.")
    with tarfile.open(archive) as files:
        files.extractall(folder, filter="data")
    (folder / "patches").rename(folder / "mindspeed_tp_patches")
    return folder


@pytest.mark.history
@pytest.mark.long
def test_what_the_first_release_saved(first_release, tmp_path):
    launch("save", tmp_path, [first_release, *WITHOUT_TE])
    former = torch.load(tmp_path / "dense/torch/model_optim_0.pt", weights_only=False)["model"]
    assert "decoder.layers.0.input_layernorm.weight" in former
    launch("resume", tmp_path, PATH)
    for job in JOBS:
        assert_resumed(tmp_path / job)


@pytest.mark.long
@pytest.mark.skipif(not has_te(), reason="needs Transformer Engine")
@pytest.mark.parametrize(
    "paths", [(WITHOUT_TE, PATH), (PATH, WITHOUT_TE)], ids=["to TE", "from TE"]
)
def test_between_machines_with_and_without_te(paths, tmp_path):
    jobs = [f"latent-experts/{each}" for each in ("torch", "torch_dist", "fully_reshardable")]
    jobs += ["dense/fully_reshardable", "dividing/dp_reshardable"]
    for action, path in zip(("save", "resume"), paths, strict=True):
        launch(action, tmp_path, path, jobs)
    for job in jobs:
        assert_resumed(tmp_path / job)


@pytest.mark.history
@pytest.mark.long
@pytest.mark.skipif(has_te(), reason="It has nothing to do with Transformer Engine.")
def test_what_the_first_release_imported(first_release, tmp_path):
    names = "gpt2", "llama 3.2", "mistral", "glm", "bloom"
    sources = [save_tiny(name, tmp_path / name) for name in names]
    program = """import sys
from mindspeed_tp.checkpoint import import_hf
for source in sys.argv[1:]:
    import_hf(source, source + " before")"""
    path = os.pathsep.join(filter(None, map(str, [first_release, *WITHOUT_TE])))
    run(sys.executable, "-P", "-c", program, *sources, PYTHONPATH=path)
    for source in sources:
        before, now = (source.with_name(f"{source.name} {when}") for when in ("before", "now"))
        export_hf(before, tmp_path / "exported", overwrite=True)
        assert_same_bits(tmp_path / "exported", source)
        assert import_hf(source, now) == (before / "megatron_flags.txt").read_text().split()
        require_one_model(now, save=before)
