"""The layout that a model keeps, and its checkpoints record, has every split of its parameters."""

import pytest

from mindspeed_tp.layers.sharded import ShardedLayer
from tests_extend.harness.cases import MLA, MOE, Case
from tests_extend.harness.direct import model_and_batch
from tests_extend.unit_tests.common import DistributedTest

pytestmark = pytest.mark.parity

# By a part of the parameter's name; the first that fits.
SPLITS = {
    "word_embeddings": "vocabulary",
    "output_layer": "vocabulary",
    "linear_qkv": "qkv",
    "linear_q_down_proj": "latent_query_down",
    "linear_kv_down_proj": "latent_key_value_down",
    "linear_q_up_proj": "latent_query",
    "linear_q_proj": "latent_query",
    "linear_kv_up_proj": "latent_key_value",
    "eh_proj": "mtp_projection",
    "shared_experts": "shared_experts",
    "local_experts": "experts",
    "linear_fc": "ffn",
}


class TestCompleteLayout(DistributedTest):
    world_size = 3

    @pytest.mark.parametrize(
        "config",
        [
            MOE | {"moe_shared_expert_intermediate_size": 23, "moe_layer_freq": 2},
            MOE | {"mtp_num_layers": 1},
            MLA,
            MLA | {"q_lora_rank": None, "qk_layernorm": False},
        ],
        ids=["shared experts", "experts and mtp", "mla", "mla with a plain query"],
    )
    def test_each_split_parameter_has_the_rows_of_the_layout(self, config):
        model, _ = model_and_batch(Case(heads=10, groups=2, config=config))
        splits, used = model.tp_decision.layout.splits(), {"heads"}
        names = SPLITS | {"linear_proj": "projection" if "qkv" in splits else "latent_projection"}
        for path, parameter in model.named_parameters():
            if not getattr(parameter, "tensor_model_parallel", False):
                continue
            layer = model.get_submodule(path.rpartition(".")[0])
            assert isinstance(layer, ShardedLayer), path
            used.add(name := next(names[part] for part in names if part in path))
            halves = 2 if "fc1" in path and model.config.gated_linear_unit else 1
            assert layer.partition.split == splits[name].scaled(halves), path
            assert sum(map(len, layer.rows)) == parameter.size(parameter.partition_dim)
        assert used == splits.keys()
