"""`mindspeed_tp.sharding`, against the tensors of stock Megatron on one rank."""

import cProfile
import gc

import pytest
import torch
import torch.distributed as dist
from megatron.core import tensor_parallel

from mindspeed_tp import UnsupportedError, sharding
from mindspeed_tp.backends.libraries import has_te
from tests_extend.commons import assert_close
from tests_extend.harness import shards
from tests_extend.harness.cases import EVEN, LLAMA, MLA, MOE, Case, Parallel
from tests_extend.harness.direct import model_and_batch
from tests_extend.harness.ranks import run_on
from tests_extend.harness.training import Trainer, oracle
from tests_extend.system_tests.test_gated_delta_net import SPANNING
from tests_extend.system_tests.test_mamba import hybrid
from tests_extend.unit_tests.common import DistributedTest

pytestmark = [pytest.mark.parity, pytest.mark.te]

SHARED = {"moe_shared_expert_intermediate_size": 14}
COLUMNS, ROWS = ("linear_qkv", "linear_fc1", "in_proj"), ("linear_proj", "linear_fc2", "out_proj")
ONE_HEAD = Case(heads=1, groups=1)
KINDS = {
    "biases and sinks": {"softmax_type": "learnable"},
    "gated": LLAMA | {"attention_output_gate": True},
    "experts": MOE | SHARED,
    "wide experts": MOE | SHARED | {"moe_ffn_hidden_size": 20},
    "latent": LLAMA | MLA | {"q_lora_rank": 12, "kv_lora_rank": 10},
}


def gather_and_shard(case, expected):
    trainer = Trainer(case, Parallel(2, sequence=True))
    for name, parameter, _, _ in shards.named_shards(trainer.chunks):
        whole = torch.from_numpy(expected[name]).to(parameter)
        assert torch.equal(sharding.gather(parameter), whole), name
        assert torch.equal(sharding.gather(parameter, 2 * parameter.data), 2 * whole), name
        assert torch.equal(sharding.shard(parameter, whole), parameter), name
        own = torch.tensor([row for rows in sharding.rows(parameter) for row in rows]).cuda()
        assert torch.equal(whole.index_select(sharding.dim(parameter) or 0, own), parameter), name


@pytest.mark.parametrize("te_spec", [has_te()] if has_te() else [False, True])
@pytest.mark.parametrize("sizes", [Case(), EVEN], ids=["uneven", "even"])
@pytest.mark.parametrize("kind", KINDS)
def test_every_parameter(kind, sizes, te_spec):
    case = sizes.but(config=KINDS[kind], te_spec=te_spec, named_weights=True, steps=1)
    expected = {name: whole.numpy() for name, whole in oracle(case).initial.items()}
    run_on(2, gather_and_shard, case, expected)


@pytest.mark.parametrize("kind", ["gated", "latent"])
def test_every_parameter_on_more_ranks_than_heads(kind):
    test_every_parameter(kind, ONE_HEAD, has_te())


class Adapted(torch.nn.Module):
    """LoRA as docs/frameworks.md has it."""

    def __init__(self, base, is_column):
        super().__init__()
        self.base, self.is_column = base, is_column
        generator = torch.Generator().manual_seed(0)
        size = {"input_size" if is_column else "output_size": 3}
        self.split = sharding.linear_like(base, **size)
        drawn = torch.randn(sharding.gather(self.split.weight).shape, generator=generator)
        self.split.weight.data.copy_(sharding.shard(self.split.weight, drawn) / 4)
        hidden = base.config.hidden_size
        self.whole = torch.nn.Parameter(torch.randn(3, hidden, generator=generator).cuda() / 4)

    def forward(self, x):
        output, bias = self.base(x)
        if self.is_column:
            return output + self.split(x @ self.whole.T)[0], bias
        return output + self.split(x)[0] @ self.whole, bias


def gradients_with_adapters(case):
    model, batch = model_and_batch(case)
    adapters = []
    for owner in list(model.decoder.layers[0].children()):
        for name in filter(owner._modules.__contains__, (*COLUMNS, *ROWS)):
            adapters.append(Adapted(getattr(owner, name), name in COLUMNS))
            setattr(owner, name, adapters[-1])
    assert adapters
    losses = model(**batch)
    losses.sum().backward()
    found = [losses.detach()]
    for each in adapters:
        dist.all_reduce(each.whole.grad)
        found += [each.whole.grad, sharding.gather(each.split.weight, each.split.weight.grad)]
    return [each.cpu().numpy() for each in found]


@pytest.mark.parametrize(
    "sizes", [Case(), EVEN.but(lengths=(13,)), ONE_HEAD], ids=["uneven", "even", "one head"]
)
def test_linears_that_line_up(sizes):
    case = sizes.but(config=LLAMA, te_spec=has_te())
    (expected,) = run_on(1, gradients_with_adapters, case)
    for found in run_on(2, gradients_with_adapters, case):
        for ours, theirs in zip(found, expected, strict=True):
            assert_close(torch.from_numpy(ours), torch.from_numpy(theirs))


@pytest.mark.skipif(not has_te(), reason="Stock's hybrids need Transformer Engine.")
@pytest.mark.parametrize("case", [SPANNING, hybrid()], ids=["Gated DeltaNet", "Mamba"])
def test_a_mixers_parameters_and_linears(case):
    expected = {name: whole.numpy() for name, whole in oracle(case).initial.items()}
    run_on(2, gather_and_shard, case, expected)
    test_linears_that_line_up(case)


def calls_to_visit_all(layers, visit):
    model, _ = model_and_batch(Case(layers=layers, config=MOE))
    gc.collect()  # Other tests' models are searched too.
    with cProfile.Profile() as profile:
        visit(model)
    return sum(entry.callcount for entry in profile.getstats())


def shard_parameters(model):
    for parameter in model.parameters():
        parameter.data = sharding.shard(parameter, parameter.detach().clone())


def adapt_linears(model):
    for layer in model.decoder.layers:
        for expert in layer.mlp.experts.local_experts:
            expert.adapter = sharding.linear_like(expert.linear_fc1, input_size=3)
            assert sharding.dim(expert.adapter.weight) == 0


@pytest.mark.parametrize("visit", [shard_parameters, adapt_linears])
def test_the_work_is_linear_in_the_layers(visit):
    (few,), (many,) = (run_on(1, calls_to_visit_all, layers, visit) for layers in (3, 30))
    assert many < 11 * few


class TestMisuse(DistributedTest):
    def test_other_shapes(self):
        linear = model_and_batch()[0].decoder.layers[0].mlp.linear_fc1
        with pytest.raises(ValueError, match=r"shape \(61, 37\), not \(60, 37\)"):
            sharding.shard(linear.weight, torch.zeros(60, 37))
        with pytest.raises(ValueError, match="values must have the shape"):
            sharding.gather(linear.weight, torch.zeros(61, 37))
        with pytest.raises(ValueError, match=r"splits its output_size of 61.*cannot become 3"):
            sharding.linear_like(linear, output_size=3)

    def test_other_objects(self):
        model = model_and_batch()[0]
        weight = model.decoder.layers[0].mlp.linear_fc1.weight
        with pytest.raises(TypeError, match="no parameter"):
            sharding.gather(weight * 2)
        with pytest.raises(TypeError, match="needs a linear"):
            sharding.linear_like(model.embedding.word_embeddings, output_size=3)
        stray = torch.nn.Parameter(weight.detach().clone())
        tensor_parallel.copy_tensor_model_parallel_attributes(stray, weight)
        with pytest.raises(UnsupportedError, match="marked as split"):
            sharding.gather(stray)

    def test_a_parameter_that_a_plain_module_shares(self):
        model = model_and_batch()[0]
        model.others = torch.nn.ParameterList(model.decoder.parameters())
        assert sharding.dim(model.decoder.layers[0].mlp.linear_fc2.weight) == 1
        assert sharding.dim(model.decoder.final_layernorm.weight) is None

    def test_a_parameter_that_was_replaced_or_converted(self):
        linear = model_and_batch()[0].decoder.layers[0].mlp.linear_fc1
        whole = sharding.gather(linear.weight)
        linear.weight = torch.nn.Parameter(2 * linear.weight.detach())
        assert torch.equal(sharding.gather(linear.weight), 2 * whole)
        assert torch.equal(sharding.gather(linear.half().weight), (2 * whole).half())
