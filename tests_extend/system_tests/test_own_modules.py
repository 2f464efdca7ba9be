"""A spec's own modules see the true config. They keep stock's split where that works."""

import pytest
import torch
import torch.distributed as dist
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.models.gpt.gpt_model import GPTModel
from megatron.core.transformer.moe.experts import SequentialMLP

from mindspeed_tp import sharding
from tests_extend.commons import assert_close, use_parallel
from tests_extend.harness.batches import make_batch
from tests_extend.harness.cases import EVEN, MLA, MOE, Case
from tests_extend.harness.models import make_config, make_model
from tests_extend.harness.own_parts import With
from tests_extend.harness.ranks import run_on

pytestmark = [pytest.mark.parity, pytest.mark.by_version]

ODD_VOCABULARY = EVEN.but(vocabulary=101, lengths=(13,), layers=1, config={"qk_layernorm": True})
SHARED_GROUP = ODD_VOCABULARY.but(groups=1)
ODD_HEADS = Case(layers=1, config={"qk_layernorm": True})
ANY_GROUPS = ["norm", "factory", "core", "method", "constructor"]


def build(case, part, tp):
    use_parallel(tp)
    return make_model(case.but(kind=With(part)), make_config(case, tp))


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
        (ODD_VOCABULARY, [*ANY_GROUPS, "norm for each head", "late norm", "gate"]),
        (SHARED_GROUP, ANY_GROUPS),
        (ODD_HEADS, ["norm for each head"]),
    ],
    ids=["odd vocabulary", "shared group", "odd heads"],
)
def test_own_parts_of_attention_equal_one_rank(case, parts):
    run_on(2, compare_with_one_rank, case, parts)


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
