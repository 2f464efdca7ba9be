"""Weights that are stored in FP8, whose only exact copy is the optimizer's."""

import re
from dataclasses import replace

import pytest
import torch

from mindspeed_tp import sharding
from mindspeed_tp.checkpoint import load_hf, save_hf
from tests_extend.commons import use_parallel
from tests_extend.harness.cases import BF16, LLAMA, Parallel
from tests_extend.harness.hf_models import save_tiny, tensors_in
from tests_extend.harness.models import make_config, make_model
from tests_extend.harness.ranks import run_on
from tests_extend.system_tests.te import test_fp8
from tests_extend.system_tests.te.test_fp8 import EXPERTS, FIRST_STEP, FP8, errors, steps_of
from tests_extend.system_tests.test_checkpoints import leg

pytestmark = test_fp8.pytestmark
IN_BF16 = FP8.but(config=LLAMA | BF16, steps=3)
STORED = IN_BF16.but(config={"fp8_param": True})
DDP = {"use_distributed_optimizer": True, "fp8_param_gather": True}
TWO = Parallel(2, sequence=True, ddp=DDP)


@pytest.mark.parametrize("recipe", ["delayed", "tensorwise"])
@pytest.mark.parametrize("config", [{}, EXPERTS], ids=["dense", "MoE"])
def test_training_equals_that_with_weights_in_bf16(config, recipe):
    """Those are quantized in each step, to the same values. test_fp8.py has their parity."""
    config = config | {"fp8_recipe": recipe}
    stored = steps_of(STORED.but(config=config), TWO)
    plain = steps_of(IN_BF16.but(config=config), Parallel(2, sequence=True))
    assert max(errors(stored, plain)) <= FIRST_STEP


def weights_of(model):
    """Returns each quantized weight whole, and the values that the optimizer will start from."""
    weights = [
        part.weight for name, part in model.named_modules() if re.search(r"linear_\w+$", name)
    ]
    exact = [getattr(each, "_high_precision_init_val", each) for each in weights]
    return [
        (sharding.gather(weight).float(), sharding.gather(weight, values).float())
        for weight, values in zip(weights, exact, strict=True)
    ]


def assert_same_but_rounded(stored, plain):
    for (rounded, exact), (expected, _) in zip(stored, plain, strict=True):
        assert torch.equal(exact, expected)
        assert 0.01 < (rounded - expected).norm() / expected.norm() < 0.1


def as_drawn(case):
    use_parallel()
    return weights_of(make_model(case, make_config(case, 2)))


@pytest.mark.parametrize("on_the_host", [True, False])
@pytest.mark.parametrize("recipe", ["delayed", "tensorwise"])
def test_the_optimizer_starts_from_the_weights_as_they_were_drawn(recipe, on_the_host):
    config = {"fp8_recipe": recipe, "use_cpu_initialization": on_the_host}
    stored, plain = (run_on(2, as_drawn, case.but(config=config))[0] for case in (STORED, IN_BF16))
    assert_same_but_rounded(stored, plain)


def loaded_and_saved(folder, out, is_stored):
    use_parallel()
    config = {"fp8_recipe": "tensorwise", "qk_layernorm": True, "layernorm_epsilon": 1e-6}
    case = IN_BF16.but(config=config | {"fp8_param": is_stored})
    model = make_model(case, make_config(case, 2))
    load_hf(model, folder)
    save_hf(model, out, like=folder, overwrite=True)
    return weights_of(model)


def test_hugging_faces_weights_reach_the_parameters_and_the_optimizer(tmp_path):
    source, out = tmp_path / "source", tmp_path / "out"
    save_tiny("qwen3", source, torch.bfloat16, hidden_size=32, head_dim=16, intermediate_size=144)
    plain, stored = (run_on(2, loaded_and_saved, source, out, each)[0] for each in (False, True))
    assert_same_but_rounded(stored, plain)
    saved = tensors_in(out)
    for name, original in tensors_in(source).items():
        assert (saved[name] - original).float().norm() <= 0.04 * original.float().norm()


def test_it_resumes_at_another_size(tmp_path):
    case = STORED.but(config={"fp8_recipe": "tensorwise"})
    run_on(2, leg, case, TWO, (0, 1), None, tmp_path)
    (expected, _), _ = run_on(2, leg, case, TWO, range(4))
    (same, _), _ = run_on(2, leg, case, TWO, (2, 3), tmp_path)
    (other, _), *_ = run_on(3, leg, case, replace(TWO, tp=3), (2, 3), tmp_path)
    assert same == expected[2:]
    assert other == pytest.approx(expected[2:], rel=0.01)
