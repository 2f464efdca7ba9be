"""Options that change only speed, and that uneven shards turn off with one line in the log."""

from dataclasses import replace

import pytest
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_with_transformer_engine_spec
from megatron.core.models.gpt.gpt_model import GPTModel

from tests_extend.harness.cases import LLAMA, MOE, Case, Parallel
from tests_extend.harness.training import assert_same_training, oracle
from tests_extend.system_tests.te import MARKS
from tests_extend.system_tests.test_expert_options import FIELDS, with_log

pytestmark = MARKS
TE = Case(te_spec=True, named_weights=True, steps=2, config=LLAMA)
EXPERTS = TE.but(config=MOE | {"moe_grouped_gemm": True})


def assert_replaced(case, plain, line):
    run, lines = with_log(case, Parallel(2, sequence=True))
    assert_same_training(run, oracle(plain))
    assert sum(f"{line}, which changes only the speed" in each for each in lines) == 1, lines


@pytest.mark.parametrize(
    ("case", "name", "on", "off"),
    [
        (TE, "fused_single_qkv_rope", True, False),
        (TE, "fused_residual_rmsnorm", True, False),
        (TE, "use_te_activation_func", True, False),
        (EXPERTS, "use_transformer_engine_op_fuser", True, False),
        (TE, "cuda_graph_impl", "local", "none"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_field(case, name, on, off):
    if name not in FIELDS:
        pytest.skip(f"This Megatron has no {name}.")
    assert_replaced(case.but(config={name: on}), case, f"sets {name}={off!r}")


def test_graphs_of_experts_that_are_padded_to_their_capacity():
    case = EXPERTS.but(config={"moe_expert_capacity_factor": 4.0}, routed_on=2)
    case = case.but(config={"moe_pad_expert_input_to_capacity": True})
    graphed = case.but(config={"cuda_graph_impl": "transformer_engine"})
    assert_replaced(graphed, case, "sets cuda_graph_impl='none'")


def with_a_fused_mlp(case, config, stock, options):
    spec = get_gpt_layer_with_transformer_engine_spec(use_te_op_fuser=True)
    return GPTModel(config, spec, case.vocabulary, max(case.lengths), **options)


def test_a_spec_with_a_fused_mlp():
    assert_replaced(replace(TE, kind=with_a_fused_mlp), TE, "builds a plain MLP")
