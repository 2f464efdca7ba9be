"""The checkpoint's record of its layout, and the names that saved pickles hold."""

import json
import pickle
from dataclasses import replace

import pytest
import torch

from mindspeed_tp import UnsupportedError
from mindspeed_tp.layout import ModelShape, Split, plan, record
from mindspeed_tp.layout.model import Experts

SHAPE = ModelShape(hidden=36, heads=9, groups=3, head_size=8, ffn=53, gated=True, vocabulary=384)
WITH_EXPERTS = replace(SHAPE, experts=Experts(width=19, ranks=2))
# What 0.1.0 wrote for either shape, at TP 2 with `--ckpt-format torch`.
RELEASED = """{"layout_version": 1, "per_rank": {"weights": true, "optimizer": false},
    "shards": {"tp": 2, "qkv": [56, 64], "ffn": [27, 26]}}"""


def refused(pattern):
    return pytest.raises(UnsupportedError, match=pattern)


@pytest.mark.parametrize("shape", [SHAPE, WITH_EXPERTS])
def test_a_record_of_the_first_release_is_read(shape, tmp_path):
    (tmp_path / record.RECORD).write_text(RELEASED)
    record.require_same(tmp_path, plan(shape, 2), {}, 2)
    with refused("per-rank format, with the layout {'tp': 2"):
        record.require_same(tmp_path, plan(shape, 3), {}, 3)


def test_a_new_record_only_adds_to_the_released_form(tmp_path):
    record.write(tmp_path, plan(SHAPE, 2), {}, weights=True, optimizer=False)
    written = json.loads((tmp_path / record.RECORD).read_text())
    assert written.pop("splits")["heads"] == [5, 4]
    assert written.pop("parameters") == {}
    assert written == json.loads(RELEASED) | {"layout_version": 2}


def test_experts_that_are_cut_otherwise_are_refused(tmp_path):
    layout = plan(WITH_EXPERTS, 2)
    other = replace(layout, splits=layout.splits | {"expert_width": Split((9, 10))})
    record.write(tmp_path, layout, {}, weights=False, optimizer=True)
    record.require_same(tmp_path, other, {}, 2)  # The optimizer is resharded.
    record.write(tmp_path, layout, {}, weights=True, optimizer=True)
    record.require_same(tmp_path, layout, {}, 2)
    with refused("'experts': .*--ckpt-convert-format"):
        record.require_same(tmp_path, other, {}, 2)


def test_a_parameter_that_is_split_otherwise_is_refused(tmp_path):
    layout, saved = plan(SHAPE, 2), {"tower.weight": [[[0, 3]], [[3, 5]]]}
    record.write(tmp_path, layout, saved, weights=True, optimizer=False)
    record.require_same(tmp_path, layout, saved, 2)
    record.require_same(tmp_path, layout, {}, 2)  # another pipeline stage
    with refused("tower.weight"):
        record.require_same(tmp_path, layout, {"tower.weight": [[[0, 2]], [[2, 5]]]}, 2)


def test_a_later_layout_version_matters_only_to_per_rank_files(tmp_path):
    later = RELEASED.replace('"layout_version": 1', '"layout_version": 3')
    (tmp_path / record.RECORD).write_text(later)
    with refused("layout version 3, but this mindspeed-tp has version 2"):
        record.require_same(tmp_path, plan(SHAPE, 2), {}, 2)
    (tmp_path / record.RECORD).write_text(later.replace("true", "false"))
    record.require_same(tmp_path, plan(SHAPE, 3), {}, 3)


def test_the_names_in_pickles_of_the_first_release():
    def unpickled(module, name):
        return pickle.loads(f"c{module}\n{name}\n.".encode())

    assert unpickled("mindspeed_tp.layout.split", "Split")((2, 1)).total == 3
    assert unpickled("mindspeed_tp.extras", "Extras")(alibi=True).as_flags() == ["--alibi"]
    x = torch.linspace(-3, 3, 7)
    activation = unpickled("mindspeed_tp_patches.extras", "tanh_gelu")
    assert torch.equal(activation(x), torch.nn.functional.gelu(x, approximate="tanh"))
