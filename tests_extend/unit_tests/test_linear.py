"""The two linear layers against `torch.nn.Linear` with the same weights."""

from itertools import product

import pytest
import torch
from megatron.core import ModelParallelConfig, tensor_parallel

from mindspeed_tp import UnsupportedError
from mindspeed_tp.layers import (
    UnalignedColumnParallelLinear,
    UnalignedRowParallelLinear,
    UnalignedVocabParallelEmbedding,
)
from mindspeed_tp.layout import Split
from tests_extend.commons import assert_close, use_parallel
from tests_extend.unit_tests.common import DistributedTest

pytestmark = pytest.mark.parity
both_kinds_of_size = pytest.mark.parametrize(("features", "length"), [(12, 12), (11, 10), (7, 2)])
BOTH = (False, True)


def options(sequence=False, **more):
    config = ModelParallelConfig(
        tensor_model_parallel_size=torch.distributed.get_world_size(),
        sequence_parallel=sequence,
        use_cpu_initialization=True,
    )
    return {"config": config, "init_method": torch.nn.init.normal_} | more


def row_options(sequence=False, **more):
    defaults = {"bias": True, "input_is_parallel": True, "skip_bias_add": False}
    return options(sequence, **defaults | more)


def own(split, group):
    rows = split.rows(group.rank())
    return slice(rows.start, rows.stop)


def reference_pass(inputs, outputs, length, bias):
    linear = torch.nn.Linear(inputs, outputs, bias).cuda()
    x = torch.randn(length, 2, inputs).cuda().requires_grad_()
    y, gradient = linear(x), torch.randn(length, 2, outputs).cuda()
    y.backward(gradient)
    return linear, x, y, gradient


def parameter(tensor):
    return torch.nn.Parameter(tensor.detach().clone())


class TestLinears(DistributedTest):
    world_size = (3, 4)

    @both_kinds_of_size
    def test_column(self, features, length):
        group, everything = use_parallel(), slice(None)
        columns = own(Split.balanced(features, group.size()), group)
        for bias, gather, overlap, sequence in product(BOTH, repeat=4):
            linear, x, y, gradient = reference_pass(5, features, length, bias)
            rows = own(Split.of_sequence(length, group.size()), group) if sequence else everything
            layer = UnalignedColumnParallelLinear(
                5,
                features,
                **options(sequence, bias=bias, gather_output=gather),
                disable_grad_reduce=not overlap,
            )
            layer.weight = parameter(linear.weight[columns])
            layer.bias = parameter(linear.bias[columns]) if bias else None

            local = parameter(x[rows])
            reduced_apart = not overlap and not sequence
            copy = tensor_parallel.copy_to_tensor_model_parallel_region
            output, unadded = layer(copy(local) if reduced_apart else local)
            shown = everything if gather else columns
            output.backward(gradient[..., shown])

            assert unadded is None
            assert_close(output, y[..., shown])
            assert_close(local.grad, x.grad[rows])
            assert_close(layer.weight.grad, linear.weight.grad[columns])
            if bias:
                assert_close(layer.bias.grad, linear.bias.grad[columns])

    @both_kinds_of_size
    def test_row(self, features, length):
        group, everything = use_parallel(), slice(None)
        columns = own(Split.balanced(features, group.size()), group)
        for bias, mode in product(BOTH, ("whole input", "split input", "sequence")):
            linear, x, y, gradient = reference_pass(features, 5, length, bias)
            sequence, split_input = mode == "sequence", mode != "whole input"
            rows = own(Split.of_sequence(length, group.size()), group) if sequence else everything
            layer = UnalignedRowParallelLinear(
                features, 5, **row_options(sequence, bias=bias, input_is_parallel=split_input)
            )
            layer.weight = parameter(linear.weight[:, columns])
            layer.bias = parameter(linear.bias) if bias else None

            given = columns if split_input else everything
            local = parameter(x[..., given])
            output, _ = layer(local)
            output.backward(gradient[rows])

            assert_close(output, y[rows])
            assert_close(local.grad, x.grad[..., given])
            assert_close(layer.weight.grad, linear.weight.grad[:, columns])
            if bias:  # summed over the ranks later, by finalize_model_grads
                assert_close(layer.bias.grad, gradient[rows].sum((0, 1)))

    def test_rows_that_are_kept_outlast_later_gathers(self):
        group = use_parallel()
        rows = own(Split.of_sequence(10, group.size()), group)
        layer = UnalignedColumnParallelLinear(5, 7, **options(True)).cuda()
        inputs = torch.randn(6, 10, 2, 5).cuda()
        sum(layer(each[rows])[0].sum() for each in inputs).backward()
        assert_close(layer.weight.grad, inputs.sum((0, 1, 2)).expand_as(layer.weight))

    def test_rows_of_any_size_go_back_to_their_ranks(self):
        group = use_parallel()
        split = Split((1, 4, 0, 2)[: group.size()])
        column = UnalignedColumnParallelLinear(
            5, 7, **options(True, keep_master_weight_for_test=True)
        )
        row = UnalignedRowParallelLinear(
            7, 5, **row_options(True, keep_master_weight_for_test=True)
        )
        x = torch.randn(split.total, 2, 5)
        expected = x @ column.master_weight.t() @ row.master_weight.t()
        output, _ = row.cuda()(column.cuda()(x[own(split, group)].cuda())[0])
        assert_close(output, expected[own(split, group)])

    def test_stock_classes_take_uneven_sizes_and_leave_even_ones(self):
        use_parallel()
        for size, uneven in ((12, False), (11, True)):
            column = tensor_parallel.ColumnParallelLinear(5, size, **options())
            row = tensor_parallel.RowParallelLinear(size, 5, **row_options())
            embedding = tensor_parallel.VocabParallelEmbedding(size, 5, **options())
            assert isinstance(column, UnalignedColumnParallelLinear) == uneven
            assert isinstance(row, UnalignedRowParallelLinear) == uneven
            assert isinstance(embedding, UnalignedVocabParallelEmbedding) == uneven

    def test_autocast(self):
        use_parallel()
        column = UnalignedColumnParallelLinear(5, 7, **options(keep_master_weight_for_test=True))
        row = UnalignedRowParallelLinear(
            7, 5, **row_options(bias=False, keep_master_weight_for_test=True)
        )
        x = torch.randn(3, 2, 5).cuda()
        with torch.autocast(x.device.type, torch.bfloat16):
            output, _ = row.cuda()(column.cuda()(x)[0])
        output.sum().backward()
        assert (output.dtype, column.weight.grad.dtype) == (torch.bfloat16, torch.float32)
        assert_close(output, x.cpu() @ column.master_weight.t() @ row.master_weight.t(), 3e-2)

    def test_bad_use(self):
        use_parallel()
        with pytest.raises(UnsupportedError, match="Cannot split 2 features"):
            UnalignedColumnParallelLinear(5, 2, **options())
        layer = UnalignedColumnParallelLinear(5, 14, **options(stride=2, gather_output=True)).cuda()
        with pytest.raises(UnsupportedError, match="stride=1"):
            layer(torch.zeros(1, 1, 5).cuda())
        with pytest.raises(RuntimeError, match=r"must have shape .* \(14, 5\)"):
            layer(torch.zeros(1, 1, 5).cuda(), weight=torch.zeros(14, 5).cuda())

    def test_token_outside_the_vocabulary(self):
        use_parallel()
        ids = torch.tensor([[3, 11]]).cuda()
        if ids.device.type != "cpu":
            pytest.skip("an assertion on the device ends the process")
        with pytest.raises(IndexError, match="Token id 11 is outside the vocabulary of 11"):
            UnalignedVocabParallelEmbedding(11, 5, **options())(ids)
