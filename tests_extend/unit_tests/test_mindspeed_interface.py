"""Code written for MindSpeed's unaligned layers, with `mindspeed` renamed to `mindspeed_tp`."""

import importlib.util

import pytest
import torch
import torch_npu  # noqa: F401
from megatron.core.transformer.transformer_config import TransformerConfig

from mindspeed_tp import megatron_adaptor  # noqa: F401
from mindspeed_tp.core.tensor_parallel.unaligned_layers.adaptor import (
    UnalignedColumnParallelLinearAdaptor,
    UnalignedRowParallelLinearAdaptor,
)
from tests_extend.commons import initialize_model_parallel, set_random_seed
from tests_extend.unit_tests.common import DistributedTest

pytestmark = pytest.mark.parity


def set_up():
    if importlib.util.find_spec("megatron.training"):
        from megatron.training.arguments import parse_args
        from megatron.training.global_vars import set_args

        set_args(parse_args(None, True))
    initialize_model_parallel(8, 1)
    set_random_seed(12345)
    config = TransformerConfig(
        num_layers=1, hidden_size=160, num_attention_heads=18, use_cpu_initialization=True
    )
    config.tensor_model_parallel_size, config.sequence_parallel = 8, True
    options = {"config": config, "init_method": config.init_method, "skip_bias_add": False}
    return torch.distributed.get_rank(), options | {"keep_master_weight_for_test": True}


def part(sizes, rank):
    return slice(sum(sizes[:rank]), sum(sizes[: rank + 1]))


def run_beside_torch(layer, x, rows, columns):
    """Returns this layer's output on its part of `x`, and the whole layer's, in float32."""
    assert not layer.bias.any()
    layer.weight.main_grad = torch.zeros_like(layer.weight)
    outputs, inputs = layer.master_weight.shape
    whole = torch.nn.Linear(inputs, outputs).npu()
    whole.load_state_dict({"weight": layer.master_weight.half(), "bias": torch.zeros(outputs)})
    output, unadded = layer(x[rows, :, columns].npu().requires_grad_())
    assert unadded is None
    return output, whole(x.float().npu()), whole


def close(actual, expected):
    torch.testing.assert_close(actual.float(), expected, rtol=5e-3, atol=5e-3)


EVEN_FEATURES, UNEVEN_FEATURES = [20] * 8, [21] * 3 + [20] * 5


class TestUnalignedLinears(DistributedTest):
    world_size = 8

    @pytest.mark.parametrize(
        ("features", "rows"), [(EVEN_FEATURES, [8] * 8), (UNEVEN_FEATURES, [9] * 3 + [8] * 5)]
    )
    def test_column(self, features, rows):
        rank, options = set_up()
        layer = UnalignedColumnParallelLinearAdaptor(160, sum(features), **options).half().npu()
        x = torch.rand(sum(rows), 180, 160).half()
        gradient = (torch.rand(sum(rows), 180, sum(features)) / 99).half().npu()
        mine = part(features, rank)
        output, expected, whole = run_beside_torch(layer, x, part(rows, rank), slice(None))
        assert output.shape == (sum(rows), 180, features[rank])
        output.backward(gradient[..., mine])
        expected.backward(gradient.float())
        close(output, expected[..., mine])
        close(layer.weight.grad, whole.weight.grad[mine])
        close(layer.bias.grad, whole.bias.grad[mine])

    @pytest.mark.parametrize(
        ("features", "rows"), [(EVEN_FEATURES, [1] * 8), (UNEVEN_FEATURES, [2] * 3 + [1] * 5)]
    )
    def test_row(self, features, rows):
        rank, options = set_up()
        options.update(bias=True, input_is_parallel=True)
        layer = UnalignedRowParallelLinearAdaptor(sum(features), 160, **options).half().npu()
        x = torch.rand(sum(rows), 180, sum(features)).half()
        gradient = torch.rand(sum(rows), 180, 160).half().npu()
        mine, my_rows = part(features, rank), part(rows, rank)
        output, expected, whole = run_beside_torch(layer, x, slice(None), mine)
        assert output.shape == (rows[rank], 180, 160)
        output.backward(gradient[my_rows])
        expected.backward(gradient.float())
        close(output, expected[my_rows])
        close(layer.weight.grad, whole.weight.grad[:, mine])
        close(layer.bias.grad, gradient[my_rows].float().sum((0, 1)))
