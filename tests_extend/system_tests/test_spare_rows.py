"""A block that pads an uneven sequence once. All models here have biases that are not zero."""

from dataclasses import dataclass, replace
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

from mindspeed_tp.backends.libraries import has_te
from mindspeed_tp_patches.entry import spare_rows
from tests_extend.harness.cases import EVEN, FULL_RECOMPUTE, MLA, MOE, Case, Parallel
from tests_extend.harness.load_balancing import SHARE
from tests_extend.harness.ranks import run_on
from tests_extend.harness.training import (
    aimed,
    assert_same_training,
    gathered,
    oracle,
    train_on_rank,
)
from tests_extend.harness.user_programs import KINDS, Program

pytestmark = [pytest.mark.parity, pytest.mark.te]
BASE = Case(steps=2, te_spec=has_te())
PADDED = {"MINDSPEED_TP_COLLECTIVES": "padded"}  # as on NCCL and HCCL
TWO, FOUR = (Parallel(tp, sequence=True, environment=PADDED) for tp in (2, 4))
DIVIDING = EVEN.but(steps=2, lengths=(13,), te_spec=has_te())
EXPERTS = MOE | {"normalization": "LayerNorm", "moe_shared_expert_intermediate_size": 23}
PACKED = {"batch": 1, "documents": "packed"}


def _on_rank(case, parallel, log):
    with patch.object(spare_rows, "with_rows", wraps=spare_rows.with_rows) as padding:
        run = train_on_rank(case, parallel, log)
    return run, any(call.args[0].dim() == 3 for call in padding.call_args_list)


def check(case, parallel, padded_on, log=False):
    """Compares with one rank. `padded_on` says for each rank whether its blocks padded once."""
    runs, padded = zip(*run_on(parallel.world_size, _on_rank, case, parallel, log), strict=True)
    one_rank = case.but(documents=case.documents and "apart")
    if log:
        (expected,) = run_on(1, train_on_rank, one_rank, Parallel(stock=True), True)
    assert_same_training(gathered(runs), gathered([expected]) if log else oracle(one_rank))
    assert list(padded) == padded_on


PADS = {
    "dense": BASE,
    "sizes that divide": DIVIDING,
    "the local spec": BASE.but(te_spec=False),
    "the local spec on sizes that divide": DIVIDING.but(te_spec=False),
    "a causal mask": BASE.but(mask="causal"),
    "the loader's documents": BASE.but(mask="documents", batch=3),
    "packed": BASE.but(**PACKED),
    "a window and sinks": BASE.but(config={"window_size": (3, 0), "softmax_type": "learnable"}),
    "an output gate and norms": BASE.but(
        config={"attention_output_gate": True, "qk_layernorm": True}
    ),
    "mla": BASE.but(config=MLA, te_spec=True),
    "packed mla": BASE.but(config=MLA, te_spec=True, **PACKED),
    "mtp": BASE.but(config={"mtp_num_layers": 1}),
    "recomputed microbatches": BASE.but(lengths=(13, 7), config=FULL_RECOMPUTE | EXPERTS),
}


@pytest.mark.parametrize("name", PADS)
def test_spare_rows_change_no_result_and_no_gradient(name):
    check(PADS[name], FOUR, [True] * 4)


@pytest.mark.parametrize("dispatcher", ["alltoall", "allgather"])
def test_they_reach_no_router(dispatcher):
    case = BASE.but(config=EXPERTS | {"moe_token_dispatcher_type": dispatcher})
    check(case, FOUR, [True] * 4, log=True)


def test_a_pipeline_under_hooks_that_gather_parameters():
    ddp = dict.fromkeys(["use_distributed_optimizer", "overlap_grad_reduce"], True)
    parallel = replace(TWO, pp=2, ddp=ddp | {"overlap_param_gather": True})
    check(BASE.but(lengths=(13, 13), named_weights=True), parallel, [True] * 4)


def with_a_penalty(x):
    """An activation whose gradient has a term for each row that it sees."""
    x.register_hook(lambda gradient: gradient + 1e-3)
    return torch.tanh(x)


DOES_NOT_PAD = {
    "mla with split down-projections": BASE.but(config=MLA, te_spec=False),
    "a user's activation": BASE.but(config={"activation_func": with_a_penalty}, te_spec=False),
    "not causal": BASE.but(mask_type="no_mask"),
    "a mask matrix": BASE.but(mask="left padding"),
    "bert": BASE.but(kind="bert"),
    "more ranks than heads": BASE.but(heads=3),
    "spare rows on two ranks": BASE.but(lengths=(6,)),
    "a pack with gaps": BASE.but(batch=1, packs=(((4, 6), (7, 7)),), documents="as given"),
    "a pack with padding at its end": BASE.but(batch=1, packs=(((11, 13),),), documents="as given"),
}


@pytest.mark.parametrize("name", DOES_NOT_PAD)
def test_where_spare_rows_would_show_each_collective_pads(name):
    check(DOES_NOT_PAD[name], FOUR, [False] * 4)


@pytest.mark.parametrize("kind", KINDS)
def test_a_users_code_sees_no_spare_rows(kind):
    (case,) = run_on(1, aimed, BASE.but(program=Program(kind, "decoder.layers.*.self_attention")))
    check(case, TWO, [False] * 2)


@dataclass(frozen=True)
class WatchedOnOneRank:
    rank: int
    lengths: tuple = (41,)

    def in_this_process(self):
        return torch.enable_grad()

    def apply_to(self, model):
        if dist.get_rank() == self.rank and dist.get_world_size() > 1:
            model.decoder.layers[0].self_attention.linear_proj.register_forward_hook(self.check)

    def check(self, module, inputs, outputs):
        assert len(inputs[0]) in self.lengths


@pytest.mark.long
@pytest.mark.parametrize("name", PADS)
def test_the_ranks_need_not_agree(name):
    program = WatchedOnOneRank(0, PADS[name].lengths)
    check(PADS[name].but(program=program), TWO, [False, True])


@pytest.mark.parametrize("rank", [0, 2])
@pytest.mark.parametrize(
    ("changes", "environment"),
    [
        ({"config": EXPERTS}, {}),
        ({}, SHARE),
        (PACKED, SHARE),
        ({"mask": "documents"}, SHARE),
        ({"heads": 9, "groups": 3, "hidden": 36, "ffn": 48, "te_spec": False}, {}),
    ],
    ids=["experts", "balanced", "balanced and packed", "balanced documents", "stock's layers"],
)
def test_a_rank_with_a_hook_decides_by_itself(changes, environment, rank):
    case = BASE.but(heads=4, groups=2, hidden=11, lengths=(41,), program=WatchedOnOneRank(rank))
    parallel = Parallel(3, sequence=True, environment=PADDED | environment)
    check(case.but(**changes), parallel, [each != rank for each in range(3)])
