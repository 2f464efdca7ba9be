"""Dropout and initialisation on the device depend on the rank, so one rank is no oracle."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

from tests_extend.commons import assert_close, use_parallel
from tests_extend.harness.batches import make_batch
from tests_extend.harness.cases import FULL_RECOMPUTE, Case, Parallel
from tests_extend.harness.models import make_config, make_model
from tests_extend.harness.training import assert_same_training, train
from tests_extend.unit_tests.common import DistributedTest

pytestmark = pytest.mark.parity
either_mode = pytest.mark.parametrize("sequence", [False, True], ids=["tp", "sp"])
DROPOUT = Case(config={"hidden_dropout": 0.25, "attention_dropout": 0.25})


def on_all_ranks(tensor):
    tensors = [None] * dist.get_world_size()
    dist.all_gather_object(tensors, tensor.detach().cpu())
    return tensors


@either_mode
@pytest.mark.parametrize(
    "recompute",
    [FULL_RECOMPUTE, {"recompute_granularity": "selective", "recompute_modules": ["core_attn"]}],
    ids=["full", "selective"],
)
def test_recomputation_repeats_dropout(recompute, sequence):
    # `train` also checks that replicated parameters and losses agree in every bit.
    parallel = Parallel(2, sequence=sequence)
    assert_same_training(train(DROPOUT.but(config=recompute), parallel), train(DROPOUT, parallel))


def test_recomputation_repeats_dropout_in_a_pipeline():
    case, parallel = DROPOUT.but(lengths=(13, 6, 9)), Parallel(2, pp=2, sequence=True)
    assert_same_training(train(case.but(config=FULL_RECOMPUTE), parallel), train(case, parallel))


def test_initialisation_on_the_device():
    case = Case(hidden=128, steps=1, config={"use_cpu_initialization": False})
    for name, weight in train(case, Parallel(4, sequence=True)).initial.items():
        if weight.dim() == 2:
            expected = 0.1 if "linear_proj" in name or "linear_fc2" in name else 0.2
            assert weight.std() == pytest.approx(expected, rel=0.05)
            assert abs(weight.mean()) < 0.01
            assert weight.unique().numel() > 0.99 * weight.numel(), "ranks drew the same numbers"


class TestDropout(DistributedTest):
    @either_mode
    def test_hidden_dropout_is_shared_exactly_where_ranks_share_tokens(self, sequence):
        use_parallel()
        case = DROPOUT.but(lengths=(200,))
        model = make_model(case, make_config(case, 2, sequence))
        torch.rand(dist.get_rank() * 5)  # as a data loader does on one rank only
        batch = make_batch(case, 0, 0)
        dropped = model.embedding(batch["input_ids"], batch["position_ids"]) == 0
        assert dropped.float().mean().item() == pytest.approx(0.25, abs=0.02)
        assert torch.equal(*on_all_ranks(dropped)) != sequence
        assert torch.equal(*on_all_ranks(model(**batch)))

    def test_attention_dropout_differs_by_rank_and_by_call(self):
        use_parallel()
        core = (
            make_model(DROPOUT, make_config(DROPOUT, 2))
            .decoder.layers[0]
            .self_attention.core_attention
        )
        heads = core.layout.heads.sizes[dist.get_rank()]
        query, key = torch.zeros(1, 500, heads, 8).cuda(), torch.ones(1, 500, 2, 8).cuda()
        first, second = (core(query, key, key, None)[..., :32] == 0 for _ in range(2))
        assert first.float().mean().item() == pytest.approx(0.25, abs=0.04)
        assert not torch.equal(first, second)
        assert not torch.equal(*on_all_ranks(first))
        assert core.eval()(query, key, key, None).eq(1).all()

    def test_torchs_checkpoint_repeats_hidden_dropout(self):
        case, gradients = Case(config={"hidden_dropout": 0.25}), []
        for wrapper in (lambda f, x: f(x), partial(checkpoint, use_reentrant=False)):
            use_parallel()
            decoder = make_model(case, make_config(case, 2)).decoder
            x = torch.randn(13, 2, case.hidden).cuda().requires_grad_()
            wrapper(partial(decoder, attention_mask=None), x).sin().sum().backward()
            gradients.append(x.grad)
        assert_close(*gradients)
