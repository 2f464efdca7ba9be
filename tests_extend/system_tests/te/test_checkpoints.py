"""Distributed checkpoints between the plugin and stock, both with TE."""

import pytest
import torch

from mindspeed_tp_patches import stock_megatron
from tests_extend.harness import shards
from tests_extend.harness.cases import LLAMA, MLA, MOE, Case, Parallel
from tests_extend.harness.ranks import run_on
from tests_extend.system_tests.te import MARKS
from tests_extend.system_tests.te.test_fp8 import EXPERTS as FP8_EXPERTS
from tests_extend.system_tests.te.test_fp8 import FP8
from tests_extend.system_tests.test_checkpoints import (
    RESHARDABLE,
    SHARDED,
    assert_continues,
    leg,
    load_weights,
    save_weights,
)

pytestmark = MARKS
TE = Case(te_spec=True, named_weights=True, lengths=(13, 13), steps=4)
EXPERTS = MOE | {"moe_shared_expert_intermediate_size": 23}
STOCK = Parallel(stock=True, ddp=SHARDED)
FORCED = {"MINDSPEED_TP_FORCE": "1"}
METADATA = RESHARDABLE | {"chained_optim_avoid_prefix": True}  # as megatron.training saves
CASES = {
    "dense": (TE, 2),
    "experts": (TE.but(heads=7, groups=1, config=EXPERTS), 4),
    "qk norm": (TE.but(heads=28, groups=4, config=LLAMA | {"qk_layernorm": True}), 8),
    "mla and mtp": (TE.but(config=MLA | {"mtp_num_layers": 1}), 2),
    "sinks": (TE.but(config={"softmax_type": "learnable"}), 2),
    "t5": (TE.but(kind="t5", groups=9), 2),
}


def there_and_back(case, ours, folder, metadata=METADATA):
    """Stock saves, the plugin resumes and saves, and stock resumes from that."""
    first, second = folder / "stock", folder / "ours"
    run_on(1, leg, case, STOCK, (0,), None, first, metadata)
    run_on(ours.world_size, leg, case, ours, (1,), first, second, metadata)
    assert_continues(case, STOCK, second, metadata)


@pytest.mark.parametrize("name", CASES)
def test_from_stock_and_back(name, tmp_path):
    case, tp = CASES[name]
    there_and_back(case, Parallel(tp, sequence=True, ddp=SHARDED), tmp_path)


@pytest.mark.parametrize("singleton", [False, True])
def test_our_own_layers_have_all_of_tes_keys(singleton, tmp_path):
    config = MLA | EXPERTS | {"mtp_num_layers": 1, "softmax_type": "learnable"}
    ours = Parallel(2, dp=2, ep=2, sequence=True, ddp=SHARDED, environment=FORCED)
    metadata = METADATA | {"singleton_local_shards": singleton}
    case = TE.but(config=config)
    run_on(ours.world_size, leg, case, ours, (0, 1), None, tmp_path, metadata)
    assert_continues(case, Parallel(dp=2, ep=2, stock=True, ddp=SHARDED), tmp_path, metadata)


def stock_loads(case, folder):
    with stock_megatron():
        return load_weights(case, folder)


def test_stock_loads_the_local_spec_with_our_layers(tmp_path):
    case = Case(config={"qk_layernorm": True})
    saved = shards.assemble(run_on(2, save_weights, case, tmp_path))
    loaded = shards.assemble(run_on(1, stock_loads, case.but(te_spec=True), tmp_path))
    assert saved.keys() == loaded.keys()
    assert all(torch.equal(saved[name], loaded[name]) for name in saved)


def test_fp8_resumes_with_its_scales(tmp_path):
    # TE 2.18 reads the scales, which are pickled, only when it is told to.
    trusting = {"NVTE_ALLOW_UNSAFE_PICKLE_EXTRA_STATE": "1"}
    case, ours = FP8.but(config=FP8_EXPERTS), Parallel(2, sequence=True, environment=trusting)
    whole, _ = run_on(2, leg, case, ours, (0, 1, 2))[0]
    run_on(2, leg, case, ours, (0, 1), None, tmp_path)
    assert run_on(2, leg, case, ours, (2,), tmp_path)[0][0] == whole[2:]
