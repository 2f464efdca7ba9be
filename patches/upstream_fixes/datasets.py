"""Stock's data loader."""

from __future__ import annotations

import importlib.util
from pathlib import Path

from mindspeed_tp_patches.engine import Call, patch


@patch(
    "megatron.core.datasets.utils:compile_helpers",
    reason="It runs make even where the library is built, and wheels have no Makefile.",
)
def compile_helpers(call: Call) -> None:
    built = importlib.util.find_spec("megatron.core.datasets.helpers_cpp")
    library = Path(built.origin) if built and built.origin else None
    if library and library.with_name("Makefile").exists():
        stale = library.with_name("helpers.cpp").stat().st_mtime > library.stat().st_mtime
        library = None if stale else library
    if library is None:
        call()
