"""Activations that wait in the host's memory for the backward pass."""

import sys
from contextlib import contextmanager
from dataclasses import dataclass, replace
from unittest import mock

import pytest
import torch

from tests_extend.harness.cases import LLAMA, MLA, MOE, Case, Parallel
from tests_extend.harness.training import assert_same_training, offloading, oracle, train
from tests_extend.system_tests.te import MARKS

pytestmark = MARKS
TE = Case(te_spec=True, named_weights=True, steps=2, layers=3, lengths=(13, 13))
TWO = Parallel(2, sequence=True)
FORCED = replace(TWO, environment={"MINDSPEED_TP_FORCE": "1"})


@dataclass(frozen=True)
class Offloading:
    """Fails unless the method that copies to the host has run."""

    by_te: bool

    @contextmanager
    def in_this_process(self):
        if self.by_te:
            owner = sys.modules["transformer_engine.pytorch.cpu_offload"].OffloadableLayerState
            with _watching(owner, "start_offload"), _offloading_small_tensors(owner):
                yield
        else:
            owner = offloading().ChunkOffloadHandler
            on_any_device = staticmethod(lambda tensor: type(tensor) is torch.Tensor)
            with (
                _watching(owner, "offload"),
                mock.patch.object(
                    owner, "_can_manage_tensor_for_offload", on_any_device, create=True
                ),
            ):
                yield

    def apply_to(self, model):
        pass


@contextmanager
def _watching(owner, name):
    with mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name)) as method:
        yield
    assert method.called


def _offloading_small_tensors(owner):
    """TE's own test asks for a million bytes on a GPU. Its other conditions are these."""

    def is_offloaded(_, tensor):
        is_kept = getattr(tensor, "_TE_do_not_offload", False) or type(tensor) is not torch.Tensor
        return not is_kept and tensor.is_contiguous()

    return mock.patch.object(owner, "_check_if_offload", is_offloaded)


@pytest.mark.parametrize("parallel", [TWO, FORCED], ids=["TE's layers", "our own layers"])
def test_whole_layers(parallel):
    config = {"cpu_offloading": True, "cpu_offloading_num_layers": 1}
    run = train(TE.but(config=config, program=Offloading(by_te=True)), parallel)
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
    run = train(case.but(program=Offloading(by_te=False)), parallel)
    assert_same_training(run, oracle(case))
