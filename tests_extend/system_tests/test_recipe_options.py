"""Options of real recipes that depend on no uneven axis."""

from contextlib import nullcontext
from unittest import mock

import pytest
import torch

from mindspeed_tp.backends.libraries import has_te
from mindspeed_tp.ops import gemm
from mindspeed_tp_patches.engine.versions import Releases
from tests_extend.commons import use_parallel
from tests_extend.harness.batches import own_context
from tests_extend.harness.cases import BF16, EVEN, LLAMA, MOE, Case, Parallel
from tests_extend.harness.draws import DEFERRING
from tests_extend.harness.launch_scripts import logged, needs_training, pretrain
from tests_extend.harness.ranks import run_on
from tests_extend.harness.training import (
    aimed,
    assert_matches_one_rank,
    assert_same_training,
    gathered,
    gradient_error,
    oracle,
    train,
    train_on_rank,
)
from tests_extend.harness.user_programs import Program
from tests_extend.system_tests.test_expert_options import FIELDS, with_log

pytestmark = [pytest.mark.parity, pytest.mark.by_version, pytest.mark.te]
MTP = Case(config={"mtp_num_layers": 2, "mtp_loss_scaling_factor": 1.0}, lengths=(20,), steps=2)


@pytest.mark.parametrize("per_token", [False, True])
@pytest.mark.parametrize("config", [{}, MOE], ids=["dense", "experts"])
def test_multi_token_prediction_with_context_parallelism(config, per_token):
    case = MTP.but(config=config | {"calculate_per_token_loss": per_token})
    # Before 0.21, stock divides that loss by each context-parallel rank's own tokens.
    is_exact = Releases(since="0.21").hold() or (per_token and Releases(before="0.17").hold())
    expected = oracle(case) if is_exact else train(case, Parallel(cp=2))
    assert_same_training(train(case, Parallel(3, cp=2, sequence=True)), expected)
    assert gradient_error(expected, oracle(case)) < 0.05


MUP = {
    "use_mup": True,
    "mup_base_hidden_size": 11,
    "mup_base_head_dim": 2,
    "mup_embedding_mult": 3.0,
    "mup_output_mult": 1.7,
}


@pytest.mark.skipif("use_mup" not in FIELDS, reason="This Megatron has no muP.")
@pytest.mark.parametrize("tied", [False, True])
def test_mup(tied):
    case = Case(
        config=MUP | {"mtp_num_layers": 1}, model={"share_embeddings_and_output_weights": tied}
    )
    assert_matches_one_rank(case, Parallel(4, sequence=True))


class WatchesTheResidual:
    def in_this_process(self):
        return nullcontext()

    def apply_to(self, model):
        model.decoder.layers[-1].register_forward_hook(self.check)

    def check(self, layer, inputs, outputs):
        assert outputs[0].dtype == torch.float32


@pytest.mark.skipif(Releases(before="0.17").hold(), reason="Its layers do not keep it in float32.")
@pytest.mark.parametrize(("config", "pp"), [(LLAMA, 1), ({}, 2)], ids=["RMSNorm", "pipeline"])
@pytest.mark.parametrize("te_spec", [False, True])
def test_a_float32_residual(te_spec, config, pp):
    """With torch's norms stock cannot run it, so the yardstick is stock without it."""
    exact = Case(config=config, te_spec=te_spec, steps=1, named_weights=True)
    half = exact.but(config=BF16)
    case = half.but(config={"fp32_residual_connection": True}, program=WatchesTheResidual())
    run = train(case, Parallel(2, pp=pp, sequence=True))
    assert gradient_error(run, oracle(exact)) <= 2 * gradient_error(oracle(half), oracle(exact))


@pytest.mark.skipif(has_te(), reason="te/test_overlap.py has these.")
def test_without_te_the_combined_schedule_runs_and_its_overlaps_are_off():
    case = Case(config=MOE | BF16, te_spec=True, lengths=(13, 7), optimizer={"clip_grad": 1e9})
    names = "overlap_moe_expert_parallel_comm", "delay_wgrad_compute", "tp_comm_overlap"
    parallel = Parallel(2, sequence=True, ep=2, expert_tp=1)
    run = train(case.but(config=dict.fromkeys(names, True)), parallel)
    assert_same_training(run, train(case, parallel))


UNEVEN_STAGES = {
    "5 on 2": (5, {}, Parallel(2, pp=2, sequence=True), [3, 2]),
    "4 on 3, on stock's layers": (4, {"mtp_num_layers": 1}, Parallel(pp=3), [1, 2, 1]),
    "in chunks": (6, MOE | {"moe_layer_freq": 2}, Parallel(pp=2, chunks=2), [1, 2, 2, 1]),
    "with the loss as a layer": (
        4,
        {"account_for_loss_in_pipeline_split": True},
        Parallel(pp=2),
        [3, 1],
    ),
}


@pytest.mark.parametrize("name", UNEVEN_STAGES)
def test_layers_that_do_not_divide_by_the_stages(name):
    layers, config, parallel, counts = UNEVEN_STAGES[name]
    case = Case(layers=layers, lengths=(13, 13), steps=2, named_weights=True, config=config)
    run, (line,) = with_log(case, parallel)
    on_one_rank = case.but(config={"account_for_loss_in_pipeline_split": False})
    assert_same_training(run, oracle(on_one_rank))
    assert line.endswith(f"{layers} layers over {len(counts)} pipeline stages as {counts}.")


def split_for_context_parallelism(length):
    use_parallel(1, context_parallel_size=2)
    with pytest.raises(ValueError, match=r"into 4 equal chunks.* 13 tokens.* such as 16"):
        own_context({"tokens": torch.zeros(2, length)})


def test_a_length_that_does_not_fit_context_parallelism():
    run_on(2, split_for_context_parallelism, 13)


@needs_training
@pytest.mark.training
@pytest.mark.long
def test_a_launch_script_with_layers_and_tokens_that_do_not_divide():
    flags = "--num-layers 5 --tp-comm-overlap --num-layers-per-virtual-pipeline-stage 2"
    output = pretrain(flags, tp=2, pp=2)
    assert output.count("splits 5 layers over 4 pipeline stages as [1, 2, 1, 1]") == 1
    assert output.count("tp_comm_overlap=False") == 1
    assert ("a sequence of 31" in output) == has_te()
    assert logged(output)[3] < logged(output)[0]


TIED = {"share_embeddings_and_output_weights": True}
DEFERRED = Case(named_weights=True, lengths=(13,) * 3, steps=2)


def deferring_on_rank(case, parallel):
    """Returns the run, and how many gradients waited for the end of a schedule."""
    with mock.patch.object(gemm, "_add_later", wraps=gemm._add_later) as later:
        return train_on_rank(case, parallel), later.call_count


@pytest.mark.parametrize(
    ("changes", "parallel", "deferred"),
    [
        ({}, {}, 6),
        ({"config": {"wgrad_deferral_limit": 2}}, {"sequence": False}, 4),
        ({"model": TIED, "config": {"mtp_num_layers": 1}}, {}, 12),
        ({"lengths": (13,) * 4}, {"dp": 2, "ddp": {"overlap_grad_reduce": True}}, 0),
    ],
    ids=["all", "a limit", "tied, with MTP", "not beside an overlapped reduction"],
)
def test_deferred_gradients_of_the_output_layer(changes, parallel, deferred):
    case, parallel = DEFERRED.but(**changes), Parallel(2, pp=2, **{"sequence": True} | parallel)
    found = run_on(parallel.world_size, deferring_on_rank, case.but(config=DEFERRING), parallel)
    runs, counts = zip(*found, strict=True)
    assert_same_training(gathered(runs), oracle(case))
    assert counts[-1] == deferred


def test_deferred_gradients_beside_a_patch_of_stocks_linear():
    (case,) = run_on(1, aimed, DEFERRED.but(program=Program("class patch", "output_layer")))
    run = train(case.but(config=DEFERRING), Parallel(2, pp=2, sequence=True))
    assert_same_training(run, oracle(case))


@pytest.mark.skipif(not has_te(), reason="Stock defers only beside the linears of TE.")
def test_stocks_output_layer_defers_no_uneven_rows_as_equal_ones():
    case = EVEN.but(te_spec=True, named_weights=True, lengths=(13,) * 3, steps=2)
    run = train(case.but(config=DEFERRING), Parallel(2, pp=2, sequence=True))
    assert_same_training(run, oracle(case))


@pytest.mark.skipif("moe_mlp_glu_interleave_size" not in FIELDS, reason="needs a newer Megatron")
@pytest.mark.skipif(not has_te(), reason="Only stock's grouped experts interleave, beside TE.")
def test_interleaved_gates_need_only_equal_experts():
    """Stock has them only in half precision."""
    config = MOE | BF16 | {"moe_grouped_gemm": True, "moe_ffn_hidden_size": 20}
    plain = Case(te_spec=True, named_weights=True, steps=1, config=config)
    case = plain.but(config={"moe_mlp_glu_interleave_size": 4})
    run = train(case, Parallel(2, sequence=True, ep=2, expert_tp=1))
    assert gradient_error(run, oracle(case)) < 0.1 < gradient_error(run, oracle(plain)) / 3


@needs_training
@pytest.mark.training
@pytest.mark.skipif(has_te(), reason="It is about a machine without TE.")
def test_flags_that_need_te_in_stock():
    flags = "--bf16 --qk-clip --qk-clip-threshold 0.1 --use-distributed-optimizer"
    output = pretrain(f"{flags} --external-cuda-graph", tp=2)
    assert "external_cuda_graph=False" in output
    assert logged(output)[1] != logged(pretrain("--bf16 --use-distributed-optimizer", tp=2))[1]


@needs_training
@pytest.mark.training
def test_chunks_need_a_layer_each():
    output = pretrain("--num-layers 5 --num-layers-per-virtual-pipeline-stage 1", pp=2, code=1)
    assert "a chunk with no layer" in output
