"""Megatron's mappings and layers on tensors that are not contiguous, against plain torch."""

import pytest
import torch
import torch.nn.functional as F
from megatron.core import ModelParallelConfig, tensor_parallel
from megatron.core.tensor_parallel import mappings

from mindspeed_tp import sharding
from tests_extend.commons import assert_close, use_parallel
from tests_extend.unit_tests.common import DistributedTest

pytestmark = pytest.mark.parity

FORMS = {
    "transposed": lambda x: x.transpose(0, -1).contiguous().transpose(0, -1),
    "batch first": lambda x: x.transpose(0, 1).contiguous().transpose(0, 1),
    "with gaps": lambda x: torch.stack([x, x], -1)[..., 0],
}
# What each mapping does forward and backward, and along which dimension.
MAPPINGS = {
    "copy_to_tensor_model_parallel_region": ("keep", "sum", 0),
    "reduce_from_tensor_model_parallel_region": ("sum", "keep", 0),
    "scatter_to_tensor_model_parallel_region": ("cut", "join", -1),
    "gather_from_tensor_model_parallel_region": ("join", "cut", -1),
    "scatter_to_sequence_parallel_region": ("cut", "join", 0),
    "gather_from_sequence_parallel_region": ("join", "sum and cut", 0),
    "reduce_scatter_to_sequence_parallel_region": ("sum and cut", "join", 0),
    "all_gather_last_dim_from_tensor_parallel_region": ("join", "sum and cut", -1),
    "reduce_scatter_last_dim_to_tensor_parallel_region": ("sum and cut", "join", -1),
}


def drawn(*shape):
    """All ranks draw the same."""
    return torch.randn(shape).cuda()


def expected(step, of_ranks, dim, rank):
    if step == "join":
        return torch.cat(list(of_ranks), dim)
    whole = of_ranks.sum(0) if "sum" in step else of_ranks[rank]
    return whole.tensor_split(2, dim)[rank] if "cut" in step else whole


class TestStrides(DistributedTest):
    world_size = 2

    @pytest.mark.parametrize("name", MAPPINGS)
    def test_mappings(self, name):
        rank, (forward, backward, dim) = use_parallel().rank(), MAPPINGS[name]
        for label, form in FORMS.items():
            inputs = drawn(2, 4, 3, 6)
            x = form(inputs[rank]).requires_grad_()
            y = getattr(mappings, name)(x)
            assert_close(y, expected(forward, inputs, dim, rank), name=label)
            gradients = drawn(2, *y.shape)
            y.backward(form(gradients[rank]))
            assert_close(x.grad, expected(backward, gradients, dim, rank), name=label)

    def test_a_gradient_that_is_expanded(self):
        use_parallel()
        x = drawn(4, 3).requires_grad_()
        mappings.copy_to_tensor_model_parallel_region(x).sum().backward()
        assert_close(x.grad, torch.full_like(x, 2))

    def test_a_gradient_that_another_tensor_shares(self):
        rank, gradients = use_parallel().rank(), drawn(2, 4, 3)
        whole, own = drawn(4, 3).requires_grad_(), drawn(4, 3).requires_grad_()
        total = 1 * own + mappings.copy_to_tensor_model_parallel_region(whole)
        total.backward(gradients[rank].clone())
        assert_close(whole.grad, gradients.sum(0))
        assert_close(own.grad, gradients[rank])

    @pytest.mark.parametrize("size", [6, 7], ids=["even", "uneven"])
    @pytest.mark.parametrize("sequence", [False, True], ids=["tp", "sp"])
    @pytest.mark.parametrize("frozen", [False, True], ids=["trained", "frozen"])
    def test_linears(self, size, sequence, frozen):
        rank, options = use_parallel().rank(), layer_options(sequence_parallel=sequence)
        options |= {"bias": False, "skip_bias_add": False}
        column = tensor_parallel.ColumnParallelLinear(5, size, **options)
        row = tensor_parallel.RowParallelLinear(size, 5, input_is_parallel=True, **options)
        layers = [layer.cuda().requires_grad_(not frozen) for layer in (column, row)]

        def own(rows):
            return rows.chunk(2)[rank] if sequence else rows

        for label, form in FORMS.items():
            weights = [sharding.gather(layer.weight).requires_grad_() for layer in layers]
            whole, gradient = drawn(4, 3, 5).requires_grad_(), drawn(4, 3, 5)
            (wanted := F.linear(F.linear(whole, weights[0]), weights[1])).backward(gradient)
            x = form(own(whole.detach())).requires_grad_()
            (between := column(x)[0]).register_hook(form)
            (y := row(form(between))[0]).backward(form(own(gradient)))
            assert_close(y, own(wanted), name=label)
            assert_close(x.grad, own(whole.grad), name=label)
            for layer, weight in () if frozen else zip(layers, weights, strict=True):
                found = sharding.gather(layer.weight, layer.weight.grad)
                assert_close(found, weight.grad, name=label)
                layer.zero_grad()

    @pytest.mark.parametrize("size", [6, 7], ids=["even", "uneven"])
    @pytest.mark.parametrize("deterministic", [False, True], ids=["usual", "deterministic"])
    def test_the_embedding(self, size, deterministic):
        use_parallel()
        options = layer_options(deterministic_mode=deterministic)
        embedding = tensor_parallel.VocabParallelEmbedding(size, 5, **options).cuda()
        ids = torch.randint(size, (4, 3)).cuda().T
        assert_close(embedding(ids), sharding.gather(embedding.weight)[ids])


def layer_options(**options):
    config = ModelParallelConfig(
        tensor_model_parallel_size=2, use_cpu_initialization=True, **options
    )
    return {"config": config, "init_method": torch.nn.init.normal_}
