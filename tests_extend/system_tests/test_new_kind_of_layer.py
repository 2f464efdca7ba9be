"""A toy mixer with three unequal sections, made to run on uneven shards by its specs alone."""

from dataclasses import dataclass

import pytest
import torch
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer import MegatronModule, ModuleSpec, build_module
from megatron.core.transformer.utils import make_sharded_tensors_for_checkpoint

from mindspeed_tp.layers.shard_spec import columns, rows
from mindspeed_tp_patches.shards import layer_kinds
from tests_extend.harness.cases import EVEN, Parallel
from tests_extend.harness.patches import patched
from tests_extend.harness.training import assert_matches_one_rank
from tests_extend.system_tests.test_checkpoints import SHARDED, STOCK, stop_and_resume

pytestmark = [pytest.mark.parity, pytest.mark.by_version]
ssm = pytest.importorskip("megatron.core.ssm.utils", reason="It came with megatron-core 0.19.")


@dataclass
class Submodules:
    in_proj: type = ColumnParallelLinear
    out_proj: type = RowParallelLinear


class Mixer(MegatronModule):
    """Written as Megatron's own layers are: for equal shards, knowing nothing of the plugin."""

    def __init__(self, config, submodules, pg_collection, **_):
        super().__init__(config)
        self.tp_group, groups, hidden = pg_collection.tp, config.mixer_groups, config.hidden_size
        own = groups // self.tp_group.size()
        self.sections = {"step": own, "key": 2 * own, "value": 4 * own}
        options = {"config": config, "init_method": config.init_method, "skip_bias_add": False}
        self.in_proj = build_module(submodules.in_proj, hidden, 7 * groups, bias=True, **options)
        options |= {"bias": False, "input_is_parallel": True}
        self.out_proj = build_module(submodules.out_proj, 4 * groups, hidden, **options)
        self.decay = torch.nn.Parameter(torch.ones(own))
        vars(self.decay).update(tensor_model_parallel=True, partition_dim=0, partition_stride=1)

    def forward(self, hidden_states, **_):
        step, key, value = self.in_proj(hidden_states)[0].split([*self.sections.values()], -1)
        gate = (key.unflatten(-1, (-1, 2)).prod(-1) + step * self.decay).sigmoid()
        return self.out_proj(value.cumsum(0) * gate.repeat_interleave(4, -1))

    def sharded_state_dict(self, prefix="", sharded_offsets=(), metadata=None):
        entries = super().sharded_state_dict(prefix, sharded_offsets, metadata)
        groups = {"tp_group": self.tp_group, "dp_cp_group": metadata["dp_cp_group"]}
        bare = {"decay": self.decay}, prefix, {"decay": 0}, sharded_offsets
        entries |= make_sharded_tensors_for_checkpoint(*bare, **groups)
        for key in (f"{prefix}in_proj.weight", f"{prefix}in_proj.bias"):
            sizes, names = [*self.sections.values()], [*self.sections]
            entries[key] = ssm._split_tensor_factory(entries[key], sizes, names, 0)
        return entries


def shard_specs(groups, config):
    in_proj = rows(step=groups, key=groups.scaled(2), value=groups.scaled(4))
    return {"in_proj": in_proj, "out_proj": columns(groups.scaled(4)), "decay": rows(groups)}


def build_mixer(call, mixer):
    layer_kinds.build_along("mixer_groups", shard_specs, call, mixer)


def gpt_with_mixers(case, config, stock, options):
    layer_kinds.add_axis("mixer_groups")
    config.mixer_groups, spec = 5, gpt_layer_specs.get_gpt_layer_local_spec()
    spec.submodules.self_attention = ModuleSpec(Mixer, submodules=Submodules())
    with patched(f"{__name__}:Mixer.__init__", None if stock else build_mixer):
        return GPTModel(config, spec, case.vocabulary, max(case.lengths), **options)


# All other sizes divide by 2 and by 4, so the mixer's axis alone brings the unaligned layers.
CASE = EVEN.but(kind=gpt_with_mixers, lengths=(12, 12), steps=4, named_weights=True)


@pytest.mark.parametrize("parallel", [Parallel(2), Parallel(3, sequence=True)], ids=["2", "3"])
def test_it_trains_as_on_one_rank(parallel):
    assert assert_matches_one_rank(CASE.but(named_weights=False), parallel).unaligned


@pytest.mark.parametrize(
    ("first", "second"),
    [(Parallel(2, dp=2, ddp=SHARDED), Parallel(4, ddp=SHARDED)), (Parallel(4), STOCK)],
    ids=["at another size", "in stock"],
)
def test_it_resumes(first, second, tmp_path):
    stop_and_resume(CASE, first, second, tmp_path)
