import shutil
from pathlib import Path

import megatron.core
import pytest

from mindspeed_tp.cli import main
from tests_extend.harness.programs import CLI, run

pytestmark = pytest.mark.long

NEEDED = "get_tensor_model_parallel_group_if_none"


@pytest.fixture(scope="module")
def old_megatron(tmp_path_factory):
    """The installed one, without a name that the patches need."""
    root = tmp_path_factory.mktemp("old")
    core = shutil.copytree(Path(megatron.core.__file__).parent, root / "megatron" / "core")
    for file in core.rglob("*.py"):
        if NEEDED.encode() in (source := file.read_bytes()):
            file.write_bytes(source.replace(NEEDED.encode(), b"another_name"))
    return str(root)


def test_demo_on_an_old_megatron_says_so_in_one_line(old_megatron):
    output = run(*CLI, "demo", code=2, PYTHONPATH=old_megatron, MINDSPEED_TP_DEVICE="cpu")
    # A CUDA build of torch logs this on a machine without a GPU.
    (line,) = (each for each in output.splitlines() if "No CUDA runtime" not in each)
    assert NEEDED in line
    assert "Install another version from docs/backends.md" in line


def test_doctor_on_an_old_megatron_starts_no_ranks(old_megatron):
    output = run(*CLI, "doctor", "--ranks=2", code=1, PYTHONPATH=old_megatron)
    assert "Install another version from docs/backends.md" in output
    assert output.endswith("Faults: megatron.\n")
    assert "Traceback" not in output


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("demo --heads 1000000 --groups 1", "limit of 1,024"),
        ("demo --layers 10000000", "--layers is 10,000,000, above mindspeed-tp's limit of 10,000"),
        (
            "demo --tp 1000 --heads 1000 --groups 1",
            "--tp is 1,000, above mindspeed-tp's limit of 128",
        ),
        (f"demo --seq {10**20}", "limit of 4,294,967,296"),
        ("demo --hidden 1000000000 --ffn 1000000000", "GiB, and this machine has"),
        ("doctor --ranks 1000", "--ranks is 1,000, above mindspeed-tp's limit of 128"),
    ],
)
def test_sizes_beyond_the_limits_start_no_ranks(capsys, command, message):
    assert main(command.split()) == 2
    assert message in capsys.readouterr().err
