"""A new kind of layer follows its specs, also where its own code says less than they do."""

from dataclasses import dataclass
from functools import partial

import pytest
import torch
import torch.distributed as dist
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer import MegatronModule, ModuleSpec, build_module

from mindspeed_tp import UnsupportedError
from mindspeed_tp.layers.shard_spec import columns, rows
from mindspeed_tp_patches.shards import layer_kinds
from tests_extend.commons import use_parallel
from tests_extend.harness.cases import EVEN, MOE, Parallel
from tests_extend.harness.models import make_config
from tests_extend.harness.patches import patched
from tests_extend.harness.ranks import run_on
from tests_extend.system_tests.test_checkpoints import leg
from tests_extend.unit_tests.common import DistributedTest

pytestmark = [pytest.mark.parity, pytest.mark.by_version]


@dataclass
class Submodules:
    first: type = ColumnParallelLinear
    second: type = RowParallelLinear


class Gate(MegatronModule):
    """It draws a bare parameter, and tells checkpoints nothing of that or of its two sections."""

    def __init__(self, config, submodules, pg_collection, **_):
        super().__init__(config)
        size, hidden = config.gate_size, config.hidden_size
        self.own = size // pg_collection.tp.size()
        self.scale = torch.nn.Parameter(torch.rand(self.own, device="cpu"))
        self.shift = torch.nn.Parameter(torch.rand(hidden, device="cpu"))
        options = {"config": config, "init_method": config.init_method, "skip_bias_add": False}
        self.first = build_module(submodules.first, hidden, 3 * size, bias=False, **options)
        options |= {"bias": False, "input_is_parallel": True}
        self.second = build_module(submodules.second, size, hidden, **options)

    def forward(self, hidden_states, **_):
        pairs, gate = self.first(hidden_states)[0].split([2 * self.own, self.own], -1)
        gated = pairs.unflatten(-1, (-1, 2)).prod(-1) * gate.sigmoid() * self.scale
        return self.second(gated)[0] + self.shift, None


def specs_without(left_out, size, config):
    specs = {
        "first": rows(pairs=size.scaled(2), gate=size),
        "second": columns(size),
        "scale": rows(size),
    }
    return {name: spec for name, spec in specs.items() if name != left_out}


def gpt(case, config, stock=False, options=None, size=6, left_out=None):
    def build(call, gate):
        layer_kinds.build_along("gate_size", partial(specs_without, left_out), call, gate)

    layer_kinds.add_axis("gate_size")
    spec = gpt_layer_specs.get_gpt_layer_local_spec(config.num_moe_experts)
    config.gate_size, spec.submodules.self_attention = size, ModuleSpec(Gate, {}, Submodules())
    with patched(f"{__name__}:Gate.__init__", build):
        return GPTModel(config, spec, case.vocabulary, max(case.lengths), **options or {})


@pytest.mark.parametrize(("first", "second"), [(2, 4), (4, 2), (2, 2)])
def test_it_resumes_between_equal_and_unequal_shards(first, second, tmp_path):
    case = EVEN.but(kind=gpt, lengths=(12, 12))
    unbroken = run_on(first, leg, case, Parallel(first), range(4))[0][0]
    run_on(first, leg, case, Parallel(first), (0, 1), None, tmp_path)
    resumed = run_on(second, leg, case, Parallel(second), (2, 3), tmp_path)[0][0]
    assert resumed == pytest.approx(unbroken[2:], rel=2e-5)


class TestUnequalShards(DistributedTest):
    world_size = 2

    def test_whole_parameters_are_alike_after_unequal_draws(self):
        use_parallel()
        case = EVEN.but(config=MOE | {"normalization": "LayerNorm"})
        layer = gpt(case, make_config(case, 2, sequence=True), size=5).decoder.layers[1]
        for parameter in (layer.self_attention.shift, layer.mlp.router.weight):
            of_ranks = [None, None]
            dist.all_gather_object(of_ranks, parameter.tolist())
            assert of_ranks[0] == of_ranks[1]

    def test_a_linear_without_a_spec_is_refused(self):
        use_parallel()
        with pytest.raises(UnsupportedError, match=r"marks second\.weight as split"):
            gpt(EVEN, make_config(EVEN, 2), size=5, left_out="second")
