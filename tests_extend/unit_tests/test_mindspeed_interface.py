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


def run_beside_torch(layer, x, rows, columns):
    """Returns this layer's output on its part of `x`, and the whole layer's, in float32."""
    assert not layer.bias.any()
    layer.weight.main_grad = torch.zeros_like(layer.weight)
    whole = torch.nn.Linear(160, 160).npu()
    whole.load_state_dict({"weight": layer.master_weight.half(), "bias": torch.zeros(160)})
    output, unadded = layer(x[rows, :, columns].npu().requires_grad_())
    assert unadded is None
    return output, whole(x.float().npu()), whole


def close(actual, expected):
    torch.testing.assert_close(actual.float(), expected, rtol=5e-3, atol=5e-3)


class TestUnalignedLinears(DistributedTest):
    world_size = 8

    def test_column(self):
        rank, options = set_up()
        layer = UnalignedColumnParallelLinearAdaptor(160, 160, **options).half().npu()
        x, gradient = torch.rand(64, 180, 160).half(), (torch.rand(64, 180, 160) / 99).half().npu()
        mine = slice(20 * rank, 20 * rank + 20)
        output, expected, whole = run_beside_torch(
            layer, x, slice(8 * rank, 8 * rank + 8), slice(None)
        )
        assert output.shape == (64, 180, 20)
        output.backward(gradient[..., mine])
        expected.backward(gradient.float())
        close(output, expected[..., mine])
        close(layer.weight.grad, whole.weight.grad[mine])
        close(layer.bias.grad, whole.bias.grad[mine])

    def test_row(self):
        rank, options = set_up()
        options.update(bias=True, input_is_parallel=True)
        layer = UnalignedRowParallelLinearAdaptor(160, 160, **options).half().npu()
        x, gradient = torch.rand(8, 180, 160).half(), torch.rand(8, 180, 160).half().npu()
        mine = slice(20 * rank, 20 * rank + 20)
        output, expected, whole = run_beside_torch(layer, x, slice(None), mine)
        assert output.shape == (1, 180, 160)
        output.backward(gradient[rank, None])
        expected.backward(gradient.float())
        close(output, expected[rank, None])
        close(layer.weight.grad, whole.weight.grad[:, mine])
        close(layer.bias.grad, gradient[rank].float().sum(0))
