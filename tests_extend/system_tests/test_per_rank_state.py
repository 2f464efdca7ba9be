"""What a program saved rank by rank, with no layout record, in a former order or cut."""

import copy
import math

import pytest
import torch
import torch.distributed as dist

from mindspeed_tp import UnsupportedError
from mindspeed_tp.layers.parameters import weight_spec
from mindspeed_tp.layout.record import VERSION_KEY
from tests_extend.commons import use_parallel
from tests_extend.harness.cases import MLA, MOE, Case
from tests_extend.harness.models import make_config, make_model
from tests_extend.harness.ranks import run_on
from tests_extend.harness.shards import local_name
from tests_extend.unit_tests.common import DistributedTest

pytestmark = pytest.mark.parity
EXPERTS = MOE | {"moe_grouped_gemm": True, "moe_layer_freq": [0, 1]}


def build(case, seed=1):
    return make_model(case, make_config(case, use_parallel(seed=seed).size(), sequence=True))


def in_one_group(model):
    return model.parameters()


def by_decay(model):
    """A norm and a bias are equally long, so the shapes do not tell the order."""
    return [{"params": [p for p in model.parameters() if p.dim() == dim]} for dim in (1, 2)]


def by_name(model):
    return [parameter for _, parameter in sorted(model.named_parameters())]


def adam_after_a_step(model, grouping):
    adam = torch.optim.AdamW(grouping(model))
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)
    adam.step()
    return adam


@pytest.mark.te
class TestTorchsOwnOptimizer(DistributedTest):
    @pytest.mark.parametrize("grouping", [in_one_group, by_decay])
    @pytest.mark.parametrize("config", [{}, MLA | EXPERTS], ids=["dense", "latent experts"])
    def test_the_local_specs_moments_reach_their_parameters(self, config, grouping):
        local, model = build(Case(config=config)), build(Case(config=config, te_spec=True), seed=2)
        saved, adam = adam_after_a_step(local, grouping), torch.optim.AdamW(grouping(model))
        model.load_state_dict(local.state_dict())
        adam.load_state_dict(saved.state_dict())
        by_local_name = {local_name(name): each for name, each in model.named_parameters()}
        for _ in range(2):  # Its own state, which is in today's order, must then stay as it is.
            for name, parameter in local.named_parameters():
                expected = saved.state[parameter]["exp_avg"]
                if "down_proj" in name:  # TE's spec has these whole.
                    layer = local.get_submodule(name.rpartition(".")[0])
                    expected = weight_spec(layer).gather(expected)
                assert torch.equal(adam.state[by_local_name[name]]["exp_avg"], expected), name
            adam.load_state_dict(copy.deepcopy(adam.state_dict()))

    def test_an_order_that_cannot_be_known_is_refused(self):
        local, model = build(Case()), build(Case(te_spec=True))
        model.load_state_dict(local.state_dict())
        saved = adam_after_a_step(local, by_name).state_dict()
        with pytest.raises(UnsupportedError, match=r"in the order of model\.parameters"):
            torch.optim.AdamW(by_name(model)).load_state_dict(saved)

    def test_the_local_spec_refuses_tes_order(self):
        local, model = build(Case()), build(Case(te_spec=True))
        saved = adam_after_a_step(model, by_decay).state_dict()
        with pytest.raises(UnsupportedError, match="in the order of TE's spec"):
            torch.optim.AdamW(by_decay(local)).load_state_dict(saved)


def load_former_cut(case, sizes):
    model, rank = build(case), dist.get_rank()
    parameters, weights = dict(model.named_parameters()), dict(model.state_dict())
    saved, expected = adam_after_a_step(model, in_one_group).state_dict(), {}
    for group in saved["param_groups"]:
        del group[VERSION_KEY]  # Version 1 wrote no such key.
    for number, (name, parameter) in enumerate(parameters.items()):
        if name.startswith(("embedding.word_embeddings", "output_layer")):
            shape = sum(sizes), *parameter.shape[1:]
            expected[name] = torch.arange(math.prod(shape)).view(shape).float().cuda()
            weights[name] = expected[name].split(sizes)[rank]
            saved["state"][number] |= dict.fromkeys(("exp_avg", "exp_avg_sq"), weights[name])
    model.load_state_dict(weights)
    adam = torch.optim.AdamW(model.parameters())
    adam.load_state_dict(saved)
    for name, whole in expected.items():
        for own in (parameters[name], adam.state[parameters[name]]["exp_avg_sq"]):
            assert torch.equal(weight_spec(model.output_layer).gather(own), whole), name
    if rank == 0:  # Today's own state needs no other rank.
        model.load_state_dict(model.state_dict())


@pytest.mark.parametrize(
    ("kind", "sizes"),
    [("gpt", (16, 15, 16)), ("gpt", (5, 5, 3)), ("own", (34, 34, 33))],
    ids=["one shard keeps its size", "one rank loses all rows", "a user's own model"],
)
def test_the_vocabularys_rows_move_from_layout_version_1(kind, sizes):
    run_on(3, load_former_cut, Case(kind=kind, vocabulary=sum(sizes)), sizes)
