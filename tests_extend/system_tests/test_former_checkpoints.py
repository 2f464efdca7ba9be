"""What was saved under TE's spec resumes with the same Adam moments, with TE or without."""

import inspect
import json
import os
import sys

import pytest
import torch
import torch.distributed.checkpoint as dcp

from mindspeed_tp.backends import current_backend
from mindspeed_tp.backends.libraries import has_te
from mindspeed_tp.checkpoint import export_hf, import_hf
from mindspeed_tp.checkpoint.template_folder import require_one_model
from mindspeed_tp.checkpoint.torch_dist import read_metadata
from tests_extend.harness import releases, resume_program
from tests_extend.harness.hf_models import assert_same_bits, save_tiny
from tests_extend.harness.programs import run

pytestmark = [
    pytest.mark.te,
    pytest.mark.parity,
    pytest.mark.skipif(not current_backend().is_host, reason="The program is for the CPU."),
]
FORMATS = resume_program.PLAIN + resume_program.SHARDED
JOBS = [
    *(f"latent-experts/{each}" for each in FORMATS),
    *(f"dense/{each}" for each in ("torch", "dp_reshardable")),
    *(f"dividing/{each}" for each in ("torch", "torch-sharded", "mixed")),
]
JOBS_OF = {
    "0.1.0": [*JOBS, "dense/adamw"],
    # It had today's order, so only the vocabulary's rows move.
    "0.2.0": [
        *(f"dense/{each}" for each in ("torch-bf16", "adamw", "fully_reshardable")),
        "even-logits/torch-sharded",
        "few-tokens/dp_reshardable",
    ],
}
PATH = os.environ.get("PYTHONPATH", "").split(os.pathsep)
WITHOUT_TE = [each for each in PATH if "te_stand_in" not in each and "transformer-eng" not in each]


def launch(action, folder, path, jobs):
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
    expected, found = (json.loads((folder / f"{n}.json").read_text()) for n in ("save", "resume"))
    assert found == pytest.approx(expected, rel=1e-2 if "bf16" in folder.name else 2e-5), folder
    if folder.name == "adamw":  # Its state has no names.
        return
    saved, resumed = tensors_in(folder / "saved"), tensors_in(folder / "resumed")
    assert saved.keys() == resumed.keys()
    assert sum("exp_avg_sq" in key and bool(saved[key].any()) for key in saved) >= 10
    for key in saved:
        assert torch.equal(saved[key], resumed[key]), f"{folder}: {key}"


@pytest.mark.history
@pytest.mark.long
@pytest.mark.parametrize("release", releases.COMMITS)
def test_what_an_earlier_release_saved(release, tmp_path):
    launch("save", tmp_path, [releases.unpack(release, tmp_path), *WITHOUT_TE], JOBS_OF[release])
    former = torch.load(tmp_path / "dense/adamw/model_optim_0.pt", weights_only=False)["model"]
    assert ("decoder.layers.0.input_layernorm.weight" in former) == (release == "0.1.0")
    assert len(former["embedding.word_embeddings.weight"]) == 50  # It is 56 now.
    launch("resume", tmp_path, PATH, JOBS_OF[release])
    for job in JOBS_OF[release]:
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
@pytest.mark.parametrize(
    ("release", "names"),
    [
        ("0.1.0", ["gpt2", "llama 3.2", "mistral", "glm", "bloom"]),
        ("0.2.0", ["gemma2", "qwen3_moe", "deepseek_v3"]),
    ],
)
def test_what_an_earlier_release_imported(release, names, tmp_path):
    sources = [save_tiny(name, tmp_path / name) for name in names]
    program = """import sys
from mindspeed_tp.checkpoint import import_hf
for source in sys.argv[1:]:
    import_hf(source, source + " before")"""
    path = os.pathsep.join(filter(None, [str(releases.unpack(release, tmp_path)), *WITHOUT_TE]))
    run(sys.executable, "-P", "-c", program, *sources, PYTHONPATH=path)
    for source in sources:
        before, now = (source.with_name(f"{source.name} {when}") for when in ("before", "now"))
        export_hf(before, tmp_path / "exported", overwrite=True)
        assert_same_bits(tmp_path / "exported", source)
        assert import_hf(source, now) == (before / "megatron_flags.txt").read_text().split()
        require_one_model(now, save=before)
        # Training starts from the same model as after an import of today's.
        torch.testing.assert_close(
            *(tensors_in(each / "release") for each in (before, now)), rtol=0, atol=0
        )


def test_state_in_todays_format_never_imports_the_migrations(tmp_path):
    """The jobs have TE's shape and a vocabulary that does not divide, in each per-rank format."""
    jobs = [f"few-tokens/{each}" for each in ("torch", "torch-sharded", "adamw")]
    jobs.append("latent-experts/torch")
    block = "import sys; sys.modules['mindspeed_tp_patches.migration'] = None\n"
    for action in ("save", "resume"):
        program = sys.executable, "-P", "-c", block + inspect.getsource(resume_program)
        run(*program, action, tmp_path, *jobs)
