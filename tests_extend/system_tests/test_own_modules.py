"""A spec's own modules see the true config. They equal one rank, or are refused when built."""

import pytest
import torch
import torch.distributed as dist
from megatron.core import tensor_parallel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.models.gpt.gpt_model import GPTModel
from megatron.core.transformer.attention import SelfAttention
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.moe.experts import SequentialMLP
from megatron.core.transformer.spec_utils import build_module

from mindspeed_tp import UnsupportedError, sharding
from tests_extend.commons import assert_close, use_parallel
from tests_extend.harness.batches import make_batch
from tests_extend.harness.cases import EVEN, MLA, MOE, Case
from tests_extend.harness.models import make_config
from tests_extend.harness.ranks import run_on

pytestmark = [pytest.mark.parity, pytest.mark.by_version]

ODD_VOCABULARY = EVEN.but(vocabulary=101, lengths=(13,), layers=1, config={"qk_layernorm": True})
SHARED_GROUP = ODD_VOCABULARY.but(groups=1)
ODD_HEADS = Case(layers=1, config={"qk_layernorm": True})


class OverAllHeads(torch.nn.Module):
    def __init__(self, config, hidden_size, eps):
        super().__init__()
        self.features = config.num_attention_heads * hidden_size

    def forward(self, x):
        squares = x.square().sum(dim=(-2, -1), keepdim=True)
        squares = tensor_parallel.reduce_from_tensor_model_parallel_region(squares)
        squares = tensor_parallel.copy_to_tensor_model_parallel_region(squares)
        return x * torch.rsqrt(squares / self.features)


class Factory:
    def __new__(cls, **options):
        return OverAllHeads(**options)


class ForEachHead(OverAllHeads):
    normalizes_each_head = True

    def forward(self, x):
        return x * torch.rsqrt(x.square().sum(dim=-1, keepdim=True) / self.features)


class OwnQueries(SelfAttention):
    def get_query_key_value_tensors(self, *args, **kwargs):
        query, key, value = super().get_query_key_value_tensors(*args, **kwargs)
        return 1.5 * query, key, value


class OwnConstructor(OwnQueries):
    """It skips the constructor of `SelfAttention`, as ms-swift's Qwen3-Next does."""

    def __init__(self, config, submodules, **options):
        super(SelfAttention, self).__init__(config, submodules, attention_type="self", **options)
        sizes = config.hidden_size, self.query_projection_size + 2 * self.kv_projection_size
        options = {"config": config, "init_method": config.init_method}
        self.linear_qkv = build_module(submodules.linear_qkv, *sizes, **options)
        self.q_layernorm = self.k_layernorm = None


class LateNorm(SelfAttention):
    def __init__(self, config, **options):
        super().__init__(config, **options)
        self.q_layernorm = OverAllHeads(config, config.kv_channels, 0.0)


class Gated(SelfAttention):
    def __init__(self, config, **options):
        super().__init__(config, **options)
        sizes = config.hidden_size, self.query_projection_size
        options = {"config": config, "init_method": config.init_method}
        self.gate = tensor_parallel.ColumnParallelLinear(*sizes, **options)
        self.linear_proj.register_forward_pre_hook(lambda _, inputs: inputs[0] * self.gates)

    def forward(self, hidden_states, **options):
        self.gates = self.gate(hidden_states)[0].sigmoid()
        return super().forward(hidden_states, **options)


class OwnCore(DotProductAttention):
    def forward(self, query, *args, **kwargs):
        return super().forward(1.5 * query, *args, **kwargs)


PARTS = {
    "norm": ("q_layernorm", OverAllHeads),
    "factory": ("q_layernorm", Factory),
    "norm for each head": ("q_layernorm", ForEachHead),
    "core": ("core_attention", OwnCore),
    "method": (None, OwnQueries),
    "constructor": (None, OwnConstructor),
    "late norm": (None, LateNorm),
    "gate": (None, Gated),
}


def build(case, part, tp):
    use_parallel(tp)
    spec, (name, kind) = get_gpt_layer_local_spec(qk_layernorm=True), PARTS[part]
    if name:
        setattr(spec.submodules.self_attention.submodules, name, kind)
    else:
        spec.submodules.self_attention.module = kind
    return GPTModel(make_config(case, tp), spec, case.vocabulary, 13).cuda()


def loss_and_gradient(case, part, tp):
    model = build(case, part, tp)
    losses = model(**make_batch(case, 0, 0))
    losses.sum().backward()
    weight = model.decoder.layers[0].self_attention.linear_qkv.weight
    return losses.detach(), sharding.gather(weight, weight.grad)


def compare_with_one_rank(case, parts):
    expected = [loss_and_gradient(case, part, 1) for part in parts]
    for part, of_one_rank in zip(parts, expected, strict=True):
        for ours, theirs in zip(loss_and_gradient(case, part, 2), of_one_rank, strict=True):
            assert_close(ours, theirs, name=part)


@pytest.mark.parametrize(
    ("case", "parts"),
    [
        (ODD_VOCABULARY, list(PARTS)),
        (SHARED_GROUP, ["norm", "factory", "core", "method", "constructor"]),
        (ODD_HEADS, ["norm for each head"]),
    ],
    ids=["odd vocabulary", "shared group", "odd heads"],
)
def test_own_parts_of_attention_equal_one_rank(case, parts):
    run_on(2, compare_with_one_rank, case, parts)


def build_on_uneven_heads():
    # Stock's constructor takes 9 heads in 1 group on 2 ranks, and fails only in the forward pass.
    for case in (ODD_HEADS, ODD_HEADS.but(groups=1)):
        for part in sorted(PARTS.keys() - {"norm for each head"}):
            with pytest.raises(UnsupportedError, match=r"A custom .*9 heads.* on 2 ranks"):
                build(case, part, 2)


def test_own_parts_are_refused_when_built_on_uneven_heads():
    run_on(2, build_on_uneven_heads)


def configs_seen():
    seen = []

    class Norm(torch.nn.LayerNorm):
        def __init__(self, config, hidden_size, eps):
            super().__init__(hidden_size, eps)
            seen.append(dict(vars(config)))

    class Experts(SequentialMLP):
        def __init__(self, count, config, *args, **kwargs):
            seen.append(dict(vars(config)))
            super().__init__(count, config, *args, **kwargs)

    ranks = dist.get_world_size()
    experts = {"expert_model_parallel_size": ranks, "expert_tensor_parallel_size": 1}
    use_parallel(ranks, **experts)
    case = Case(layers=1, config=MLA | MOE | experts | {"num_moe_experts": 3})
    config = make_config(case, ranks, sequence=True)
    spec = get_gpt_layer_local_spec(3, qk_layernorm=True, multi_latent_attention=True)
    spec.submodules.self_attention.submodules.kv_layernorm = Norm
    with pytest.MonkeyPatch.context() as patch:  # The backend names the class in all versions.
        patch.setattr("megatron.core.models.backends.SequentialMLP", Experts)
        spec.submodules.mlp = get_gpt_layer_local_spec(3).submodules.mlp
    GPTModel(config, spec, case.vocabulary, 13)
    return [(each["num_attention_heads"], each["moe_token_dispatcher_type"]) for each in seen]


def test_latent_norms_and_uneven_experts_see_the_true_config():
    assert run_on(2, configs_seen) == [[(9, "alltoall")] * 2] * 2
