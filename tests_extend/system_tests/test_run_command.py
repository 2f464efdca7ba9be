"""`mindspeed-tp run`."""

import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests_extend.harness.programs import CLI, ROOT, TORCHRUN, python, run

pytestmark = pytest.mark.long

LOADED = "'mindspeed_tp.megatron_adaptor' in sys.modules"


def test_exit_code_and_missing_command():
    run(*CLI, "run", "bash", "-c", "exit 42", code=42)
    assert "cannot run no-such-program" in run(*CLI, "run", "no-such-program", code=127)
    assert "Give a command" in run(*CLI, "run", code=2)


def test_signals_reach_the_command():
    script = "trap 'exit 9' TERM; echo ready; for i in $(seq 200); do sleep 0.05; done"
    with subprocess.Popen([*CLI, "run", "bash", "-c", script], stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGTERM)
        assert process.wait(10) == 9


def test_processes_without_torch_stay_light_and_keep_their_sitecustomize(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('mine')")
    code = "import sys; print(sorted({'torch', 'wrapt', 'mindspeed_tp_patches'} & {*sys.modules}))"
    output = run(*CLI, "run", "env", f"PYTHONPATH={tmp_path}", sys.executable, "-c", code)
    assert output.split() == ["mine", "[]"]


@pytest.mark.parametrize("first", ["torch", "megatron.core", "mindspeed_tp.layers"])
def test_spawned_children_get_the_adaptor_whatever_they_import_first(first, tmp_path):
    script = tmp_path / "parent.py"
    script.write_text(
        "import importlib.util, multiprocessing, sys\n"
        "def child():\n"
        "    importlib.util.find_spec('torch')\n"
        f"    import {first}\n"
        f"    print('loaded', {LOADED})\n"
        "if __name__ == '__main__':\n"
        "    multiprocessing.get_context('spawn').Process(target=child).start()\n"
    )
    assert "loaded True" in run(*CLI, "run", "bash", "-c", f"PYTHONPATH= {sys.executable} {script}")


def test_it_refuses_to_load_beside_mindspeed(tmp_path):
    (tmp_path / "mindspeed").mkdir()
    (tmp_path / "mindspeed/megatron_adaptor.py").touch()
    for order in (("mindspeed", "mindspeed_tp"), ("mindspeed_tp", "mindspeed")):
        imports = "; ".join(f"import {package}.megatron_adaptor" for package in order)
        assert "Import only one of them" in python(imports, code=1, cwd=tmp_path)


def test_a_tp_group_that_spans_two_nodes(tmp_path):
    script = tmp_path / "unedited.py"
    source = (ROOT / "examples/train_text.py").read_text()
    script.write_text(source.replace("import mindspeed_tp.megatron_adaptor", "pass"))
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]

    def node(number):
        flags = f"--nnodes=2 --node-rank={number} --master-addr=127.0.0.1 --master-port={port}"
        launch = (*CLI, "run", *TORCHRUN[:3], *flags.split(), script, script, 6)
        # Nodes share no memory.
        return run(*launch, MINDSPEED_TP_COLLECTIVES="broadcast", timeout=240)

    with ThreadPoolExecutor() as threads:
        output, _ = threads.map(node, (0, 1))
    losses = [float(line.split()[-1]) for line in output.splitlines() if line.startswith("step")]
    assert losses[5] < losses[0] - 0.5
