"""The layout that a model keeps, and its checkpoints record, has every split of its parameters."""

import pytest

from mindspeed_tp.layers.parameters import spec_of
from mindspeed_tp.layers.state import decision_of
from tests_extend.harness.cases import MLA, MOE, Case
from tests_extend.harness.direct import model_and_batch
from tests_extend.unit_tests.common import DistributedTest

pytestmark = pytest.mark.parity

# By a part of the parameter's name; the first that fits.
AXES = {
    "word_embeddings": "vocabulary",
    "output_layer": "vocabulary",
    "linear_q_down_proj": "query_latent",
    "linear_kv_down_proj": "kv_latent",
    "self_attention": "heads",
    "eh_proj": "mtp_projection",
    "shared_experts": "shared_expert_width",
    "local_experts": "expert_width",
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
        layout, used = decision_of(model).layout, set()
        for path, parameter in model.named_parameters():
            spec = spec_of(parameter)
            assert bool(spec) == getattr(parameter, "tensor_model_parallel", False), path
            if spec is None:
                continue
            used.add(axis := next(AXES[part] for part in AXES if part in path))
            halves = 2 if "fc1" in path and model.config.gated_linear_unit else 1
            expected = [layout[axis].scaled(halves)]
            expected = layout.attention_widths().values() if axis == "heads" else expected
            assert (spec.axis, spec.dim) == (axis, parameter.partition_dim), path
            assert spec.split in expected, path
            assert spec.own_size == parameter.size(spec.dim)
        assert layout.splits.keys() - used <= {"experts", "ffn"}
        assert ("ffn" in used) == layout.shape.has_dense_mlp
