"""What happens beside a version of a framework that was never tested. It is a package of ours."""

import pytest

from tests_extend.harness.programs import ROOT, TORCHRUN, run

PROGRAM = """
import mindspeed_tp.megatron_adaptor
import pytest, torch.distributed as dist
from tests_extend.harness.cases import EVEN, Case
from tests_extend.harness.direct import model_and_batch
import mbridge.core.bridge

dist.init_process_group("gloo")
model, batch = model_and_batch(EVEN)
model(**batch)
with pytest.raises(RuntimeError, match="mbridge 9.9 uneven shards.*lacks .*Install mbridge 0.15"):
    model_and_batch(Case())
dist.destroy_process_group()
"""


@pytest.mark.long
def test_one_warning_and_a_missing_target_stops_only_uneven_models(tmp_path, monkeypatch):
    (tmp_path / "mbridge/core").mkdir(parents=True)
    (tmp_path / "mbridge/__init__.py").write_text("__version__ = '9.9'")
    (tmp_path / "mbridge/core/bridge.py").write_text("class Bridge: ...")
    (tmp_path / "program.py").write_text(PROGRAM)
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=":")
    output = run(*TORCHRUN, "--nproc-per-node=2", tmp_path / "program.py")
    assert output.count("tested with mbridge 0.15.1, not with 9.9") == 1


UNPORTED = """
import mindspeed_tp.megatron_adaptor
import pytest, torch.distributed as dist
from tests_extend.harness.cases import EVEN, Case
from tests_extend.harness.direct import model_and_batch

dist.init_process_group("gloo")
import nemo_rl
model_and_batch(EVEN)
with pytest.raises(RuntimeError, match="nemo-rl 9.9 uneven shards.*not ported. Install nemo-rl"):
    model_and_batch(Case())
import slime
with pytest.raises(RuntimeError, match="slime 9.9 uneven shards.*not ported. Install slime 0.3"):
    model_and_batch(Case())
dist.destroy_process_group()
"""


@pytest.mark.long
def test_a_checkout_that_is_not_ported_gets_no_uneven_model(tmp_path, monkeypatch):
    for package in ("nemo_rl", "slime"):
        (tmp_path / f"{package}.py").write_text("__version__ = '9.9'")
    (tmp_path / "program.py").write_text(UNPORTED)
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=":")
    run(*TORCHRUN, "--nproc-per-node=2", tmp_path / "program.py")
