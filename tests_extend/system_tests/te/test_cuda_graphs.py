"""TE's CUDA graphs give the results of eager steps. On a CPU, the driver's part is a stand-in."""

import os
from contextlib import contextmanager, nullcontext
from dataclasses import replace

import pytest
import torch
from megatron.core import num_microbatches_calculator as microbatches
from megatron.core.tensor_parallel.random import initialize_rng_tracker
from megatron.core.transformer.cuda_graphs import TECudaGraphHelper

from mindspeed_tp.backends import current_backend
from mindspeed_tp.local_ranks.pool import RankFailure
from tests_extend.harness import cuda_graphs, shards
from tests_extend.harness.cases import BF16, LLAMA, MLA, MOE, Case, Parallel
from tests_extend.harness.ranks import run_on
from tests_extend.harness.training import Trainer
from tests_extend.system_tests.te import MARKS
from tests_extend.system_tests.test_expert_options import FIELDS

pytestmark = MARKS
ON_CPU = current_backend().is_host
SCOPE = "cuda_graph_modules" if "cuda_graph_modules" in FIELDS else "cuda_graph_scope"
# Megatron's static inputs are always bf16.
DENSE = Case(te_spec=True, named_weights=True, lengths=(13, 13), config=LLAMA | BF16)
EXPERTS = DENSE.but(config=MOE | {"moe_shared_expert_intermediate_size": 23})
EXPERTS = EXPERTS.but(config={"moe_permute_fusion": not ON_CPU})
ROUTER = ["attn", "moe_router", "moe_preprocess"]
THREE = Parallel(3, sequence=True)
TWO = Parallel(2, sequence=True)
JOBS = {
    "whole layers": (DENSE, [], TWO),
    "a causal mask": (DENSE.but(mask="causal"), ["attn"], TWO),
    "no sequence parallelism": (DENSE, ["attn", "mlp"], Parallel(2)),
    "stock's layers": (DENSE.but(heads=8, groups=4, ffn=48, vocabulary=96), [], TWO),
    "more ranks than heads": (DENSE.but(heads=2, groups=1), [], THREE),
    "mla and mtp": (DENSE.but(config=MLA | {"mtp_num_layers": 1}), [], TWO),
    "context parallelism": (DENSE.but(lengths=(12,), mask="causal"), [], replace(TWO, cp=2)),
    "a pipeline": (DENSE, [], replace(TWO, pp=2)),
    "the router": (EXPERTS, ROUTER, TWO),
    "the fused router": (EXPERTS.but(config={"moe_router_fusion": True}), ROUTER, TWO),
    "uneven experts": (EXPERTS, ROUTER, replace(THREE, ep=3, expert_tp=1)),
}


@contextmanager
def tes_random_streams():
    initialize_rng_tracker(use_te_rng_tracker=True, force_reset=True)
    try:
        yield
    finally:
        initialize_rng_tracker(force_reset=True)


def captured(trainer):
    case, calculator = trainer.case, microbatches.reconfigure_num_microbatches_calculator
    sizes = {"global_batch_size": len(case.lengths), "micro_batch_size": 1, "data_parallel_size": 1}
    calculator(rank=1, rampup_batch_size=None, **sizes)
    inputs = trainer.chunks, trainer.chunks[0].config, case.lengths[0], case.batch
    helper = TECudaGraphHelper(*inputs, optimizers=[trainer.optimizer])
    helper.create_cudagraphs()


def weights_after_steps(case, parallel, later=None):
    """With graphs, only the first step is eager."""
    os.environ["MINDSPEED_TP_COLLECTIVES"] = "padded"  # as on NCCL
    has_graphs, before = "cuda_graph_impl" in case.config, cuda_graphs.Graph.replays
    with cuda_graphs.stand_in() if ON_CPU else nullcontext(), tes_random_streams():
        trainer = Trainer(case, parallel)
        for step in range(case.steps):
            if step == 1 and has_graphs:
                captured(trainer)
                trainer.case = case.but(**later or {})
            trainer.backward(step)
            trainer.update()
    assert not ON_CPU or (cuda_graphs.Graph.replays > before) == has_graphs
    return trainer.snapshot()


def with_graphs(case, scope):
    return case.but(config={"cuda_graph_impl": "transformer_engine", SCOPE: scope})


def assert_graphs_change_nothing(case, scope, parallel):
    graphed, eager = (
        shards.assemble(run_on(parallel.world_size, weights_after_steps, each, parallel))
        for each in (with_graphs(case, scope), case)
    )
    torch.testing.assert_close(graphed, eager, rtol=0, atol=0)


@pytest.mark.parametrize("name", JOBS)
def test_graphs_change_no_result(name):
    assert_graphs_change_nothing(*JOBS[name])


@pytest.mark.parametrize(
    ("later", "message"),
    [
        ({"lengths": (14, 14)}, "captured for 13 tokens, but this microbatch has 14"),
        ({"mask": "documents"}, "takes no mask but the causal one"),
    ],
    ids=["length", "mask"],
)
def test_inputs_that_the_graphs_would_get_wrong(later, message):
    with pytest.raises(
        RankFailure, match=f"(?s)rank . failed.*{message}.*rank . failed.*{message}"
    ):
        run_on(2, weights_after_steps, with_graphs(DENSE, []), TWO, later)
