"""Beside TE: cuts that follow FP8's unit, and a rank that holds no row of the vocabulary."""

import torch
from megatron.core import tensor_parallel
from megatron.core.optimizer import optimizer

from tests_extend.commons import use_parallel
from tests_extend.harness.cases import Case, Parallel
from tests_extend.harness.models import make_config, make_model
from tests_extend.harness.ranks import run_on
from tests_extend.harness.training import assert_matches_one_rank
from tests_extend.system_tests.te import MARKS

pytestmark = MARKS
SMALL = Case(te_spec=True, vocabulary=13, layers=1, steps=2)


def scattered_and_held():
    use_parallel()
    case = Case(te_spec=True, hidden=32, head_size=16, ffn=80, config={"fp8": "hybrid"})
    mlp = make_model(case, make_config(case, 4)).decoder.layers[0].mlp
    own = tensor_parallel.scatter_to_tensor_model_parallel_region(torch.arange(80).cuda())
    return own.tolist(), [row for rows in mlp.linear_fc2.shard_spec.own for row in rows]


def test_a_width_that_divides_is_scattered_as_fp8_has_cut_it():
    results = run_on(4, scattered_and_held)
    assert sorted(len(held) for _, held in results) == [16, 16, 16, 32]
    assert all(scattered == held for scattered, held in results)


def test_fused_adam_beside_an_empty_parameter():
    assert_matches_one_rank(SMALL, Parallel(3))


def test_no_kernel_is_given_an_empty_tensor():
    """TE's would leave the tensors before it without their update."""
    lists = [[torch.ones(2), torch.ones(0, 3)], [torch.ones(2), torch.ones(0, 3)]]
    (given,) = run_on(1, shapes_at_the_kernel, lists)
    assert given == [[(2,)], [(2,)]]


def shapes_at_the_kernel(lists):
    def kernel(chunk_size, flag, lists):
        return [[tuple(each.shape) for each in tensors] for tensors in lists]

    return optimizer.multi_tensor_applier(kernel, None, lists)
