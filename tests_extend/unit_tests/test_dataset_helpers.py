"""A Megatron checkout compiles a library for its datasets when it first trains."""

import sys
import sysconfig

from megatron.core.datasets import utils


def test_the_library_is_named_for_the_python_that_runs(tmp_path, monkeypatch):
    (tmp_path / "Makefile").write_text("LIBEXT = .other.so\nall:\n\ttouch helpers_cpp$(LIBEXT)\n")
    monkeypatch.setattr(utils, "__file__", str(tmp_path / "utils.py"))
    monkeypatch.setitem(sys.modules, "megatron.core.datasets.helpers_cpp", None)
    utils.compile_helpers()
    built = [file.name for file in tmp_path.glob("helpers_cpp*")]
    assert built == [f"helpers_cpp{sysconfig.get_config_var('EXT_SUFFIX')}"]
