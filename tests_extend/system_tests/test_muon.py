"""Muon, on the real emerging-optimizers."""

from unittest.mock import patch

import pytest
import torch
from megatron.core.distributed import DistributedDataParallel
from megatron.core.optimizer import layer_wise_optimizer as layer_wise

from mindspeed_tp.backends.libraries import has_te
from mindspeed_tp_patches.engine.versions import MUON_OWNERS_FOLLOW_THE_BUFFER, Releases
from tests_extend.harness import training
from tests_extend.harness.cases import BF16, LLAMA, MLA, MOE, Case, Parallel
from tests_extend.harness.draws import HAS_MUON
from tests_extend.harness.launch_scripts import logged, needs_training, pretrain
from tests_extend.harness.ranks import run_on
from tests_extend.harness.training import (
    Trainer,
    assert_matches_one_rank,
    assert_same_training,
    train,
)
from tests_extend.system_tests.test_checkpoints import stop_and_resume

pytestmark = [
    pytest.mark.parity,
    pytest.mark.brief,
    pytest.mark.skipif(not HAS_MUON, reason="needs an emerging-optimizers that suits Megatron"),
]
# Its default precision rounds to bf16 within each iteration.
MUON = Case(
    config=LLAMA,
    steps=2,
    named_weights=True,
    lengths=(29, 29),
    te_spec=has_te(),
    optimizer={
        "optimizer": "muon",
        "lr": 0.02,
        "muon_tp_mode": "duplicated",
        "muon_fp32_matmul_prec": "highest",
    },
)
TWO, FOUR = Parallel(2, sequence=True), Parallel(4, sequence=True)
CASES = {
    "duplicated": (MUON, FOUR),
    "distributed": (MUON.but(optimizer={"muon_tp_mode": "distributed"}), TWO),
    "one matrix for Q, K and V": (MUON.but(optimizer={"muon_split_qkv": False}), TWO),
    "more ranks than heads": (MUON.but(heads=3), FOUR),
    "experts": (MUON.but(config=MOE), TWO),
    "latent attention": (MUON.but(config=MLA), TWO),
}


@pytest.mark.parametrize("name", CASES)
def test_it_takes_one_ranks_step(name):
    assert_matches_one_rank(*CASES[name])


class WithOwnersInTheBuffer:
    """Wraps the model as Megatron's training does from 0.18 on."""

    def in_this_process(self):
        return patch.object(training, "DistributedDataParallel", self.wrap)

    def apply_to(self, model):
        pass

    def wrap(self, config, ddp, model):
        layer_wise.tag_params_for_buffer_routing([model])
        ddp.use_distributed_optimizer = True
        compute = layer_wise.LayerWiseDistributedOptimizer.compute_full_param_layout
        layout = compute(list(model.parameters()), None, 2, ddp)
        return DistributedDataParallel(config, ddp, model, full_param_layout=layout)


WRAPPINGS = {}
if Releases(before="0.21").hold():
    WRAPPINGS["by size"] = None
if MUON_OWNERS_FOLLOW_THE_BUFFER.hold():
    WRAPPINGS["by buffer"] = WithOwnersInTheBuffer()


@pytest.mark.parametrize("program", list(WRAPPINGS.values()), ids=list(WRAPPINGS))
def test_replicas_agree_on_who_updates_a_weight(program):
    """The first TP rank has 56 QKV rows and 62 of the MLP. The second has 64 and 60.

    Stock has `dist_muon` only in bf16, so it is compared with `muon`, which rounds alike.
    """
    case = MUON.but(ffn=61, config=BF16, optimizer={"clip_grad": 1e9})
    parallel = Parallel(2, dp=2, sequence=True)
    options = {"optimizer": "dist_muon", "use_distributed_optimizer": False}
    run = train(case.but(optimizer=options, program=program), parallel)
    assert_same_training(run, train(case, parallel))


def test_it_resumes_at_another_size(tmp_path):
    stop_and_resume(MUON.but(steps=4), TWO, FOUR, tmp_path)


def blockwise_update(case):
    """Returns the gradient of a QKV weight's float32 copy, and its update without momentum."""
    trainer = Trainer(case, TWO)
    weight = trainer.chunks[0].module.module.decoder.layers[0].self_attention.linear_qkv.weight
    trainer.backward(0)
    gradient, before = weight.main_grad.clone(), weight.main_param.clone()
    trainer.update()
    return gradient, (before - weight.main_param).detach() / case.optimizer["lr"]


def test_blockwise_takes_each_ranks_queries_keys_and_values_by_themselves():
    from emerging_optimizers.orthogonalized_optimizers.muon_utils import newton_schulz

    options = {"muon_tp_mode": "blockwise", "weight_decay": 0.0, "muon_scale_mode": "spectral"}
    case = MUON.but(config=BF16, optimizer=options)
    rows = ["qqqkvqq", "qkvqqqkv"]  # as in docs/architecture.md
    for kinds, (gradient, update) in zip(rows, run_on(2, blockwise_update, case), strict=True):
        for kind in "qkv":
            own = torch.tensor([each == kind for each in kinds]).repeat_interleave(8)
            expected = newton_schulz(gradient[own], 5) * max(gradient[own].shape) ** 0.5
            torch.testing.assert_close(update[own], expected, atol=1e-3, rtol=0)


@needs_training
@pytest.mark.training
def test_the_layer_wise_optimizer_of_a_launch_script():
    flags = "--optimizer muon --muon-tp-mode duplicated --bf16 --clip-grad 0 --ffn-hidden-size 61"
    expected = logged(pretrain(flags, tp=2, dp=2))
    found = logged(pretrain(f"{flags} --use-distributed-optimizer", tp=2, dp=2))
    assert found and found == pytest.approx(expected, rel=2e-5)
