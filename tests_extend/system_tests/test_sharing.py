"""Ranks that compute parts of each other's heads, against one rank."""

import os
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from mindspeed_tp.backends import current_backend
from mindspeed_tp.backends.libraries import has_te
from tests_extend.commons import use_parallel
from tests_extend.harness.cases import FULL_RECOMPUTE, MLA, Case, Parallel
from tests_extend.harness.counting import CollectiveCounter
from tests_extend.harness.direct import model_and_batch
from tests_extend.harness.fused_paths import FusedPaths
from tests_extend.harness.load_balancing import SHARE, train_sharing
from tests_extend.harness.models import make_config, make_model
from tests_extend.harness.ranks import run_on
from tests_extend.harness.training import aimed, assert_same_training, oracle
from tests_extend.harness.user_programs import Program

pytestmark = [pytest.mark.parity, pytest.mark.te]
on_the_cpu = pytest.mark.skipif(not current_backend().is_host, reason="it looks at CPU kernels")
# Rank 0 has two heads and the others one, so it lends the beginning of a head and a middle part.
BASE = Case(heads=4, groups=4, hidden=11, lengths=(40,), layers=1, steps=2, te_spec=has_te())
THREE = Parallel(3, sequence=True)
SINKS, WINDOW = {"softmax_type": "learnable"}, {"window_size": (9, 0)}
SELECTIVE = {"recompute_granularity": "selective", "recompute_modules": ["core_attn"]}

KINDS = {
    "causal": BASE,
    "whole heads too": BASE.but(heads=13, groups=1, hidden=40),
    "not causal": BASE.but(mask_type="no_mask"),
    "a window and sinks": BASE.but(config=WINDOW | SINKS),
    "a two-sided window": BASE.but(mask_type="no_mask", config={"window_size": (7, 5)}),
    "mla": BASE.but(config=MLA),
    "the loader's documents": BASE.but(mask="documents, read on rank 0", batch=3),
    "a mask for each head": BASE.but(mask="per head", te_spec=False),
    "blind queries": BASE.but(mask="left padding", config=SINKS),
    "only the sinks learn": BASE.but(frozen="softmax_offset", config=SINKS),
    "recomputed": BASE.but(config=FULL_RECOMPUTE | {"qk_layernorm": True}),
    "t5": BASE.but(kind="t5"),
}


@pytest.mark.parametrize("kind", KINDS)
def test_kinds(kind):
    assert_same_training(train_sharing(KINDS[kind], THREE), oracle(KINDS[kind]))


@pytest.mark.parametrize(
    ("changes", "parallel"),
    [
        ({"documents": "packed", "config": SINKS}, THREE),
        ({"documents": "packed", "mask_type": "no_mask"}, THREE),
        ({"documents": "padded", "config": WINDOW}, THREE),
        ({"documents": "padded", "heads": 3, "groups": 3}, Parallel(2, cp=2, sequence=True)),
    ],
    ids=["sinks", "not causal", "padding and a window", "context parallel"],
)
def test_packed_documents(changes, parallel):
    case = BASE.but(batch=1, **changes)
    assert_same_training(train_sharing(case, parallel), oracle(case.but(documents="apart")))


@on_the_cpu
@pytest.mark.parametrize("config", [WINDOW, SINKS], ids=["a window", "sinks"])
def test_late_queries_go_to_an_accelerators_packed_kernel(config):
    case = BASE.but(te_spec=False, config=config)
    run = train_sharing(case.but(program=FusedPaths("packed-attention", None)), THREE)
    assert_same_training(run, oracle(case))


def test_torchs_recomputation_stops_at_the_same_place_on_all_ranks():
    program = Program("checkpoint_wrapper", "decoder.layers.*.self_attention.core_attention")
    (case,) = run_on(1, aimed, BASE.but(program=program))
    assert_same_training(train_sharing(case, THREE), oracle(case))


class WatchedOnOneRank(Program):
    def in_this_process(self):
        return torch.enable_grad()

    def apply_to(self, model):
        if dist.get_rank() == self.target:
            softmax = model.decoder.layers[0].self_attention.core_attention.scale_mask_softmax
            softmax.register_forward_hook(self.check)

    def check(self, module, inputs, probabilities):
        assert probabilities.shape[2:] == (40, 40)


@pytest.mark.parametrize("rank", [0, 1])
def test_a_hook_on_one_rank_sees_whole_heads(rank):
    case = BASE.but(te_spec=False)
    run = train_sharing(case.but(program=WatchedOnOneRank("hook", rank)), THREE)
    assert_same_training(run, oracle(case))


def test_recomputation_repeats_dropout():
    case = BASE.but(config={"attention_dropout": 0.25})
    run = train_sharing(case, THREE)
    assert_same_training(train_sharing(case.but(config=SELECTIVE), THREE), run)
    assert run.losses != pytest.approx(oracle(BASE).losses, rel=1e-4)


class Largest(TorchDispatchMode):
    entries, scores = 0, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        sizes = (each.numel() for each in tree_leaves(result) if torch.is_tensor(each))
        self.entries = max([self.entries, *sizes])
        if function._opname == "_scaled_dot_product_flash_attention_for_cpu":
            is_causal = len(args) > 4 and args[4]
            self.scores += args[0].shape[:3].numel() * args[1].size(2) / (1 + is_causal)
        return result


def measure(length, variables):
    os.environ.update(variables)
    use_parallel()
    case = Case(heads=3, groups=3, hidden=8, layers=1)
    core = make_model(case, make_config(case, 2)).decoder.layers[0].self_attention.core_attention
    inputs = torch.randn(3, length, 1, len(core.heads), 8, requires_grad=True)
    with Largest() as seen:
        core(*inputs, None).sum().backward()
    return seen.entries / length, seen.scores / (length**2 / 2)


@on_the_cpu
@pytest.mark.parametrize(
    ("length", "variables", "heads"),
    [
        (4096, {}, [1.5, 1.5]),
        (4096, {"MINDSPEED_TP_SHARE": "0"}, [1, 2]),
        (512, {}, [1, 2]),
        (512, SHARE, [1.5, 1.5]),
    ],
    ids=["it pays", "forbidden", "it does not pay", "forced"],
)
def test_work_is_shared_where_it_pays_and_without_a_mask(length, variables, heads):
    largest, computed = zip(*run_on(2, measure, length, variables), strict=True)
    assert sorted(computed) == pytest.approx(heads, abs=0.05)
    assert max(largest) < 100


def is_balanced(cost, packed, **config):
    os.environ.update(MINDSPEED_TP_SHARE=cost, MINDSPEED_TP_COLLECTIVES="padded")
    case = Case(heads=3, groups=3, hidden=8, batch=1, lengths=(40,), config=config)
    model, batch = model_and_batch(case.but(packs=(((40, 40),),) if packed else ()))
    with CollectiveCounter() as counter:
        model(**batch)
    return counter.counts["all_to_all"] > 0


@pytest.mark.parametrize(
    ("cost", "packed", "varies", "expected"),
    [
        ("0,1,1e9,1e9", False, False, True),
        ("0,1,1e9,0", True, False, False),
        ("0,1,0,1e9", True, True, True),
        ("0,1,0,1e9", False, True, False),
    ],
)
def test_new_lengths_are_charged_where_they_recur(cost, packed, varies, expected):
    config = {"variable_seq_lengths": varies, "moe_token_dispatcher_type": "alltoall"}
    assert run_on(2, partial(is_balanced, cost, packed, **config)) == [expected] * 2
