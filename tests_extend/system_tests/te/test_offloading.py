"""Activations that wait in the host's memory for the backward pass."""

import sys
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import pytest
import torch

from tests_extend.harness.cases import LLAMA, MLA, MOE, Case, Parallel
from tests_extend.harness.training import assert_same_training, oracle, train
from tests_extend.system_tests.te import MARKS

pytestmark = MARKS
TE = Case(te_spec=True, named_weights=True, steps=2, layers=3, lengths=(13, 13))
TWO = Parallel(2, sequence=True)
FORCED = replace(TWO, environment={"MINDSPEED_TP_FORCE": "1"})


class OffloadingSmallTensors:
    """TE's own test asks for a million bytes on a GPU. This keeps its other conditions."""

    @contextmanager
    def in_this_process(self):
        layer = sys.modules["transformer_engine.pytorch.cpu_offload"].OffloadableLayerState
        watching = {"autospec": True, "side_effect": layer.start_offload}
        with (
            mock.patch.object(layer, "_check_if_offload", self.is_offloaded),
            mock.patch.object(layer, "start_offload", **watching) as start,
        ):
            yield
        assert start.called

    def is_offloaded(self, tensor):
        is_kept = getattr(tensor, "_TE_do_not_offload", False) or type(tensor) is not torch.Tensor
        return not is_kept and tensor.is_contiguous()

    def apply_to(self, model):
        pass


@pytest.mark.parametrize("parallel", [TWO, FORCED], ids=["TE's layers", "our own layers"])
def test_whole_layers(parallel):
    config = {"cpu_offloading": True, "cpu_offloading_num_layers": 1}
    run = train(TE.but(config=config, program=OffloadingSmallTensors()), parallel)
    assert_same_training(run, oracle(TE))


PARTS = ["attn_norm", "qkv_linear", "core_attn", "attn_proj", "mlp_norm", "expert_fc1", "moe_act"]
MODELS = {
    "groups span ranks": (TE.but(config=LLAMA | {"qk_layernorm": True}), TWO),
    "more ranks than heads": (TE.but(heads=2, groups=1), Parallel(3, sequence=True)),
    "mla and experts": (TE.but(config=MLA | MOE | {"moe_grouped_gemm": True}), TWO),
    "our own layers": (TE.but(config=MOE | {"moe_grouped_gemm": True}), FORCED),
}


@pytest.mark.parametrize("name", MODELS)
def test_parts_of_layers(name):
    """Megatron also frees the memory of each part's inputs, which nothing of ours may keep."""
    case, parallel = MODELS[name]
    config = {"fine_grained_activation_offloading": True, "offload_modules": PARTS}
    parallel = replace(parallel, config=config | {"min_offloaded_tensor_size": 1})
    run = train(case, parallel)
    assert_same_training(run, oracle(case))
