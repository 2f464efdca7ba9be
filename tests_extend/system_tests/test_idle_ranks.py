"""A rank with nothing to compute or to train still joins every collective."""

import pytest

from mindspeed_tp.backends.libraries import has_te
from tests_extend.harness.cases import EVEN, LLAMA, MLA, MOE, Case, Parallel
from tests_extend.harness.load_balancing import SHARE
from tests_extend.harness.ranks import run_on
from tests_extend.harness.training import (
    aimed,
    assert_same_training,
    gathered,
    oracle,
    reruns_of,
    train_on_rank,
)
from tests_extend.harness.user_programs import Program
from tests_extend.system_tests.test_checkpoints import RESHARDABLE, SHARDED, stop_and_resume

pytestmark = [pytest.mark.parity, pytest.mark.te]
BASE = Case(layers=1, steps=2, batch=1, named_weights=True, te_spec=has_te(), config=LLAMA)
CORE = "decoder.layers.*.self_attention.core_attention"
SINKS = {"softmax_type": "learnable", "qk_layernorm": True}
AS_IN_TRAINING = RESHARDABLE | {"chained_optim_avoid_prefix": True}
OVERLAP = {"overlap_grad_reduce": True}


def check(case, parallel):
    if case.program:
        (case,) = run_on(1, aimed, case)
    apart = case.but(documents="apart") if case.packs else case
    runs = run_on(parallel.world_size, train_on_rank, case, parallel)
    assert_same_training(gathered(runs), oracle(apart), reruns=reruns_of(apart))


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"config": SINKS},
        {"program": Program("checkpoint_wrapper", CORE)},
        {"program": Program("hook", f"{CORE}.attention_dropout"), "te_spec": False},
        {"frozen": "linear_qkv"},
    ],
    ids=["plain", "sinks", "recomputed", "watched", "frozen"],
)
def test_a_context_parallel_rank_with_only_padding(changes):
    case = BASE.but(lengths=(16,), packs=(((4, 16),),), **changes)
    check(case, Parallel(2, cp=2, sequence=True))


@pytest.mark.parametrize(
    "changes",
    [{}, {"config": SINKS}, {"heads": 1, "groups": 1, "config": MLA}],
    ids=["plain", "sinks", "teams"],
)
def test_a_microbatch_of_padding_alone(changes):
    case = BASE.but(lengths=(13, 13), packs=(((9, 13),), ((0, 13),)), **changes)
    check(case, Parallel(2, dp=2, sequence=True, ddp=OVERLAP))


@pytest.mark.parametrize("heads", [1, 3])
def test_empty_documents_in_shared_work(heads):
    """The second pack is cut so that a task has only the padding at its start."""
    packs = ((0, 0), (0, 3), (5, 6), (0, 0), (0, 2), (2, 2), (0, 0)), ((0, 9), (0, 3), (1, 1))
    case = BASE.but(heads=heads, groups=1, lengths=(13, 13), packs=packs)
    check(case, Parallel(2, sequence=True, environment=SHARE))


@pytest.mark.brief
def test_watched_latent_attention_on_a_pack():
    watched = {"program": Program("hook", f"{CORE}.attention_dropout"), "te_spec": False}
    check(BASE.but(packs=(((4, 6), (7, 7)),), config=MLA, **watched), Parallel(2))


@pytest.mark.brief
def test_an_empty_document_under_interleaved_rope():
    rope = {"config": {"rotary_interleaved": True}, "model": {"position_embedding_type": "rope"}}
    check(BASE.but(lengths=(13,), packs=(((4, 6), (0, 0), (7, 7)),), **rope), Parallel(2))


@pytest.mark.parametrize(
    ("experts", "dispatcher"), [(3, "alltoall"), (4, "alltoall"), (4, "allgather")]
)
def test_an_expert_that_is_trained_alone(experts, dispatcher):
    config = MOE | {"num_moe_experts": experts, "moe_token_dispatcher_type": dispatcher}
    case = BASE.but(layers=2, batch=2, frozen="local_experts.0.", config=config)
    check(case, Parallel(2, sequence=True, ep=2, expert_tp=1))


@pytest.mark.parametrize("length", [12, 13])
def test_an_expert_that_is_trained_alone_in_stocks_layers(length):
    config = MOE | {"moe_ffn_hidden_size": 20}
    case = EVEN.but(lengths=(length,), named_weights=True, frozen="local_experts.0.", config=config)
    check(case, Parallel(2, sequence=True, ep=2, expert_tp=1))


@pytest.mark.parametrize("ddp", [{}, SHARDED], ids=["plain", "sharded"])
def test_saving_from_a_first_stage_with_no_experts(ddp, tmp_path):
    """Its optimizer for experts has no parameter, and its first rank writes the count of steps."""
    case = BASE.but(layers=2, lengths=(13, 13), steps=4, config=MOE | {"moe_layer_freq": [0, 1]})
    sizes = {"sequence": True, "ep": 2, "expert_tp": 1, "ddp": ddp}
    stop_and_resume(
        case, Parallel(2, pp=2, **sizes), Parallel(2, **sizes), tmp_path, AS_IN_TRAINING
    )


def test_saving_mtp_from_a_rank_with_no_vocabulary(tmp_path):
    case = BASE.but(vocabulary=7, steps=4, config={"mtp_num_layers": 1})
    stop_and_resume(case, Parallel(2, sequence=True), Parallel(2), tmp_path)
