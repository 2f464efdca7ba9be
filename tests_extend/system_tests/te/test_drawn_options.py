"""Drawn jobs under the options that need another precision than float32, or a program's help."""

import random
from contextlib import nullcontext
from dataclasses import replace
from itertools import count, islice

import pytest

from tests_extend.harness.cases import BF16
from tests_extend.harness.draws import allowed_refusals, draw
from tests_extend.harness.rounding import SEEDS
from tests_extend.harness.training import (
    assert_same_training,
    gradient_error,
    oracle,
    reruns_of,
    train,
)
from tests_extend.system_tests.te import test_fp8
from tests_extend.system_tests.te.test_cuda_graphs import ROUTER, assert_graphs_change_nothing
from tests_extend.system_tests.te.test_overlap import COMBINED, DELAYED
from tests_extend.system_tests.test_drawn_jobs import DRAWS, SEED
from tests_extend.system_tests.test_expert_options import Replayed

pytestmark = [*test_fp8.pytestmark, pytest.mark.long]


def without(case, *words):
    kept = {name: x for name, x in case.config.items() if not any(w in name for w in words)}
    return replace(case, config=kept)


def plain_jobs():
    """The drawn GPTs with uneven heads, on TE's spec and with nothing of a user's around them."""
    for number in count(SEED):
        case, parallel, _ = draw(number)
        plain = {"program": None, "own_loss": None, "mask": None, "mask_type": "causal"}
        case = replace(without(case, "qk_clip", "window"), te_spec=True, optimizer={}, **plain)
        is_usual = case.kind == "gpt" and not (case.packs or case.routed_on)
        is_usual &= "experimental_attention_variant" not in case.config
        if is_usual and case.heads % parallel.tp and not allowed_refusals(case, parallel):
            yield number, case, replace(parallel, config={})


def has_experts(case):
    return "num_moe_experts" in case.config


def has_alltoall(case):
    return case.config.get("moe_token_dispatcher_type") == "alltoall"


def routing_replay(case, parallel, chance):
    case = without(case, "mtp", "moe_layer_freq").but(config={"moe_enable_routing_replay": True})
    case = case.but(config={"moe_router_fusion": False}, program=Replayed())
    assert_same_training(train(case, parallel), oracle(case), reruns=reruns_of(case))


def cuda_graphs(case, parallel, chance):
    case = without(case, "recompute").but(config=BF16, lengths=case.lengths[:1] * len(case.lengths))
    routers = [ROUTER] if has_alltoall(case) else []
    scopes = [["attn"], *routers] if has_experts(case) else [[], ["attn"], ["attn", "mlp"]]
    assert_graphs_change_nothing(case, chance.choice(scopes), parallel)


class InFloat32:
    """Megatron's config takes the combined schedule only with `bf16`, which this takes back."""

    def in_this_process(self):
        return nullcontext()

    def apply_to(self, model):
        model.config.bf16 = False


def combined_schedule(case, parallel, chance):
    case, config = without(case, "recompute"), chance.choice([COMBINED, DELAYED])
    parallel = replace(parallel, ddp=parallel.ddp | {"delay_wgrad_compute": config == DELAYED})
    run = train(case.but(config=config | {"bf16": True}, program=InFloat32()), parallel)
    assert_same_training(run, oracle(case), reruns=reruns_of(case))


def fp8(case, parallel, chance):
    """One step, since delayed scaling then still has scales of 1."""
    has_uneven_experts = case.config.get("num_moe_experts", 0) % parallel.ep
    recipe = "mxfp8" if has_uneven_experts else chance.choice(["delayed", "mxfp8"])
    unit = 16 if recipe == "delayed" else 32

    def width():
        return unit * chance.randint(parallel.tp, parallel.tp + 3)

    config = {"fp8": "hybrid", "fp8_recipe": recipe}
    for name in case.config:
        if name.endswith(("hidden_size", "intermediate_size")) and name.startswith("moe"):
            config[name] = width()
        elif name.endswith(("_rank", "_head_dim", "latent_size")):
            config[name] = unit
    case = case.but(config=config, hidden=width(), ffn=width(), head_size=unit, batch=unit, steps=1)
    error = gradient_error(train(case, parallel), oracle(case))
    # Another order of a sum rounds some values to the next FP8 number, on one rank too.
    by_rounding = (gradient_error(reruns_of(case)(seed), oracle(case)) for seed in SEEDS)
    assert error <= test_fp8.FIRST_STEP or any(error <= 2 * each for each in by_rounding), error


#: Which jobs can have each option.
SUITS = {
    routing_replay: lambda case, at: has_experts(case) and at.pp == at.cp == 1,
    cuda_graphs: lambda case, at: min(case.lengths) >= at.tp * at.cp,
    combined_schedule: lambda case, at: (
        has_alltoall(case) and at.ep > 1 and at.pp == 1 and min(case.lengths) >= at.tp * at.cp
    ),
    fp8: lambda case, at: at.world_size == at.tp <= case.heads and max(case.lengths) > 1,
}


@pytest.mark.parametrize("index", range(max(DRAWS // 12, 1)))
@pytest.mark.parametrize("check", SUITS, ids=lambda check: check.__name__)
def test_a_drawn_job_with(check, index):
    suited = (job for job in plain_jobs() if SUITS[check](*job[1:]))
    number, case, parallel = next(islice(suited, index, None))
    print(number, case, parallel)
    check(case, parallel, random.Random(number))
