"""Shards by speed: `MINDSPEED_TP_WEIGHTS`."""

import os

import pytest
import torch
import torch.distributed as dist
from megatron.core import tensor_parallel

from mindspeed_tp.backends.libraries import has_te
from tests_extend.commons import initialize_model_parallel, use_parallel
from tests_extend.harness.batches import make_batch
from tests_extend.harness.cases import EVEN, FULL_RECOMPUTE, LLAMA, MLA, MOE, Case, Parallel
from tests_extend.harness.models import make_config, make_model
from tests_extend.harness.ranks import run_on
from tests_extend.harness.training import assert_matches_one_rank
from tests_extend.system_tests.test_checkpoints import PER_RANK, SHARDED, STOCK, stop_and_resume

pytestmark = [pytest.mark.parity, pytest.mark.te]
WEIGHTS = "MINDSPEED_TP_WEIGHTS"
# Every size divides, so only the weights make the shards unequal.
DIVIDING = EVEN.but(heads=12, groups=4, config=LLAMA, te_spec=has_te(), steps=2)
EXPERTS = MOE | {"moe_ffn_hidden_size": 24, "moe_shared_expert_intermediate_size": 36}


def weighted(weights="2,1", **options):
    environment = {WEIGHTS: weights} | options.pop("environment", {})
    sizes = {"tp": weights.count(",") + 1, "sequence": True}
    return Parallel(**sizes | options, environment=environment)


JOBS = {
    "dense": (DIVIDING, weighted()),
    "the first is slow": (DIVIDING, weighted("1,0.4,2.5")),
    "no sequence parallelism": (DIVIDING, weighted(sequence=False)),
    "sizes that do not divide": (Case(config=FULL_RECOMPUTE), weighted("1,2,3,50")),
    "more ranks than heads": (Case(heads=2, groups=1), weighted("3,2,1")),
    "padded collectives": (DIVIDING, weighted(environment={"MINDSPEED_TP_COLLECTIVES": "padded"})),
    "replicas": (DIVIDING.but(lengths=(12, 6)), weighted(dp=2, ddp=SHARDED)),
    "a pipeline": (DIVIDING.but(lengths=(12, 12), named_weights=True), weighted(pp=2)),
    "variable lengths": (DIVIDING.but(lengths=(12, 2), named_weights=True), weighted(pp=2)),
    "context parallelism": (DIVIDING.but(lengths=(24,)), weighted(cp=2)),
    "split experts": (DIVIDING.but(config=EXPERTS), weighted()),
    "expert parallelism": (
        DIVIDING.but(config=EXPERTS, named_weights=True),
        weighted(ep=2, expert_tp=1),
    ),
    "mla and mtp": (DIVIDING.but(groups=12, config=MLA | {"mtp_num_layers": 1}), weighted()),
    "t5": (EVEN.but(kind="t5", groups=8), weighted()),
}


@pytest.mark.parametrize("job", JOBS)
def test_the_numbers_are_those_of_one_rank(job):
    assert_matches_one_rank(*JOBS[job])


def shards_of_a_pass(weights):
    os.environ[WEIGHTS] = weights
    use_parallel(2)
    model = make_model(DIVIDING, make_config(DIVIDING, 2, sequence=True))
    layer, rows = model.decoder.layers[0], []
    layer.register_forward_hook(lambda _, inputs, outputs: rows.append(len(outputs[0])))
    model(**make_batch(DIVIDING, 0, 0))
    return {
        "heads": layer.self_attention.linear_proj.weight.size(1) // DIVIDING.head_size,
        "ffn": layer.mlp.linear_fc2.weight.size(1),
        "vocabulary": len(model.output_layer.weight),
        "tokens": rows[0],
    }


@pytest.mark.brief
def test_heads_ffn_and_tokens_are_weighted_and_the_vocabulary_is_not():
    tokens = (6, 6) if has_te() else (8, 4)
    assert run_on(2, shards_of_a_pass, " 2, 1") == [
        {"heads": 8, "ffn": 32, "vocabulary": 48, "tokens": tokens[0]},
        {"heads": 4, "ffn": 16, "vocabulary": 48, "tokens": tokens[1]},
    ]
    equal = {"heads": 6, "ffn": 24, "vocabulary": 48, "tokens": 6}
    assert run_on(2, shards_of_a_pass, "3,3") == [equal, equal]


@pytest.mark.parametrize(
    ("first", "second", "metadata"),
    [
        (weighted(), STOCK, None),
        (weighted(ddp=SHARDED), weighted("1,2", ddp=SHARDED), PER_RANK),
    ],
    ids=["in stock", "with other weights"],
)
def test_a_checkpoint_resumes(first, second, metadata, tmp_path):
    case = DIVIDING.but(steps=4, named_weights=True)
    stop_and_resume(case, first, second, tmp_path, metadata)


def own_block():
    """Two bare linears on rows that the program has split equally, as it would for stock."""
    os.environ[WEIGHTS] = "2,1"
    use_parallel(2)
    options = {"config": make_config(EVEN, 2, sequence=True), "init_method": torch.nn.init.ones_}
    options |= {"bias": False, "skip_bias_add": False}
    first = tensor_parallel.ColumnParallelLinear(4, 6, **options)
    second = tensor_parallel.RowParallelLinear(6, 4, input_is_parallel=True, **options)
    rows = torch.arange(48.0).view(12, 1, 4).chunk(2)[dist.get_rank()].cuda()
    assert torch.equal(second(first(rows)[0])[0], 6 * rows.sum(-1, keepdim=True).expand_as(rows))


def test_a_programs_own_equal_rows_come_back_as_they_were():
    run_on(2, own_block)


def refused(weights, message):
    os.environ[WEIGHTS] = weights[dist.get_rank()]
    with pytest.raises(ValueError, match=message):
        initialize_model_parallel(2)


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        (["3,2,1"] * 2, "has 3 weights, but the tensor-parallel size is 2"),
        (["2;1"] * 2, "one positive number for each"),
        (["2,1", "1,2"], r"MINDSPEED_TP_WEIGHTS is \[3000, 1500\] on rank 0 and \[1500, 3000\]"),
    ],
)
def test_bad_weights_are_refused_on_every_rank(weights, message):
    run_on(2, refused, weights, message)
