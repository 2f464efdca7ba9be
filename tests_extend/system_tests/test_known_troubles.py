"""Inputs on which users of other systems got stuck.

Others are tested with their feature:

- 28 heads in 4 groups and 12 in 2, on 8 ranks; 3 tokens on 2 ranks and 1 on 4; Q/K norm in a group
  that spans ranks: test_parity.py
- label smoothing: test_cross_entropy.py; attention sinks: test_attention_kinds.py
- packed microbatches of odd lengths in a pipeline: test_pipelines.py
- two models of different shapes in one process: test_training_behaviour.py
- export of a vocabulary of 65535: test_hugging_face.py
- loading a vocabulary of 151669: test_checkpoints.py
- the same padding at two TP sizes: test_launch_scripts.py
"""

import pytest
import torch
from megatron.core import tensor_parallel

from mindspeed_tp.layers import cross_entropy
from tests_extend.commons import assert_close, use_parallel
from tests_extend.harness import shards
from tests_extend.harness.cases import LLAMA, MOE, Case, Parallel
from tests_extend.harness.models import make_config, make_model
from tests_extend.harness.ranks import run_on
from tests_extend.harness.training import assert_same_training, train
from tests_extend.system_tests.test_training_behaviour import descend

NARROW = Case(hidden=7, layers=1, steps=2)


@pytest.mark.parametrize(("vocabulary", "tp"), [(50257, 2), (50257, 5), (151669, 4)])
@pytest.mark.parametrize("dtype", [torch.float64])
def test_25_heads_and_a_large_vocabulary_train_unpadded(vocabulary, tp, dtype):
    """In float32, the order of a sum over so many rows alone moves it by 2e-5."""
    case = NARROW.but(heads=25, groups=25, vocabulary=vocabulary)
    expected = shards.assemble(run_on(1, descend, "gpt", case, dtype))
    trained = shards.assemble(run_on(tp, descend, "gpt", case, dtype, True))
    assert len(trained["output_layer.weight"]) == vocabulary
    for name in expected:
        assert_close(trained[name], expected[name], 1e-12, name)


def test_a_sequence_of_50341():
    """Stock's scores would take 40 GB, so the one rank has our kernels. A window keeps it quick."""
    case = NARROW.but(heads=4, groups=1, lengths=(50341,), batch=1, config={"window_size": (64, 0)})
    one_rank = train(case, Parallel(environment={"MINDSPEED_TP_FORCE": "1"}))
    assert_same_training(train(case, Parallel(4, sequence=True)), one_rank)


def parameters_held(case):
    config = make_config(case, use_parallel().size(), perform_initialization=False)
    with torch.device("meta"):
        return sum(each.numel() for each in make_model(case, config, move=False).parameters())


@pytest.mark.parametrize(
    "config", [LLAMA, MOE | {"moe_ffn_hidden_size": 769}], ids=["dense", "experts"]
)
def test_remainders_of_many_layers_do_not_pile_up(config):
    case = Case(heads=25, groups=5, hidden=200, ffn=1537, vocabulary=5001, layers=24, config=config)
    held = run_on(4, parameters_held, case)
    assert max(held) < 1.03 * sum(held) / 4


def mean_over_tokens():
    group = use_parallel()
    logits, target = torch.randn(10, 1, 9).cuda(), torch.randint(9, (10, 1)).cuda()
    own_rows = tensor_parallel.scatter_to_sequence_parallel_region(logits).requires_grad_()
    whole = tensor_parallel.gather_from_sequence_parallel_region(own_rows)
    loss = cross_entropy(whole.tensor_split(4, dim=-1)[group.rank()], target)
    expected = torch.nn.functional.cross_entropy(logits.requires_grad_()[:, 0], target[:, 0])
    (loss + expected).backward()
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(own_rows.grad, logits.grad.split(3)[group.rank()])


def test_a_mean_over_tokens_of_which_ranks_hold_different_counts():
    """The router's z-loss is such a mean too: see test_experts.py."""
    run_on(4, mean_over_tokens)
