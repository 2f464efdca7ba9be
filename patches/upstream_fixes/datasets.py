"""Fixes for the stock data loader."""

from __future__ import annotations

import importlib.util
import os
import re
import sysconfig
from argparse import Namespace
from pathlib import Path

import torch

from mindspeed_tp_patches.engine import Call, patch, versions
from mindspeed_tp_patches.upstream_fixes import permalink


@patch(
    "megatron.core.datasets.utils:compile_helpers",
    reason="It runs make even in a wheel, which has no Makefile, and for the wrong Python.",
    upstream=permalink("core/datasets/utils.py", 25),
)
def compile_helpers(call: Call) -> None:
    built = importlib.util.find_spec("megatron.core.datasets.helpers_cpp")
    library = Path(built.origin) if built and built.origin else None
    if library and library.with_name("Makefile").exists():
        stale = library.with_name("helpers.cpp").stat().st_mtime > library.stat().st_mtime
        library = None if stale else library
    if library is not None:
        return
    # The Makefile asks python3-config, which in a virtual environment is another Python's.
    given = os.environ.get("MAKEFLAGS", "")
    os.environ["MAKEFLAGS"] = f"{given} LIBEXT={sysconfig.get_config_var('EXT_SUFFIX')}"
    try:
        call()
    finally:
        os.environ["MAKEFLAGS"] = given


@patch(
    "megatron.training.training:build_train_valid_test_data_loaders",
    reason="With --split 100,0,0 it plans a validation, which then fails for lack of data.",
    upstream=permalink("training/training.py", 3402),
)
def build_loaders(call: Call) -> tuple:
    loaders, variables = call(), importlib.import_module("megatron.training.global_vars")
    if _has_validation_data(variables.get_args()):
        return loaders
    lacks_validation = torch.tensor([loaders[1] == [None]], dtype=torch.int32).cuda()
    torch.distributed.broadcast(lacks_validation, 0)  # Not every rank has the data.
    if lacks_validation.item():
        state = variables.get_train_state if versions.HAS_TRAIN_STATE.hold() else variables.get_args
        state().do_valid = False
    return loaders


def _has_validation_data(flags: Namespace) -> bool:
    """Returns whether the flags alone show that there is validation data, saving a broadcast."""
    fractions = re.findall(r"[.0-9]+", flags.split or "")
    return bool(flags.valid_data_path or (fractions[1:] and float(fractions[1])))
