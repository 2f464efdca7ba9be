"""Half precision, where TE gives attention to cuDNN. On the CPU, the stand-in has cuDNN's rules."""

import os
import sys

import pytest
import torch
from megatron.core.inference.contexts import StaticInferenceContext

from mindspeed_tp.backends import current_backend
from tests_extend.harness.batches import _packing, make_batch
from tests_extend.harness.cases import BF16, Case, Parallel
from tests_extend.harness.direct import logits_of, model_and_batch
from tests_extend.harness.load_balancing import SHARE, train_sharing
from tests_extend.harness.ranks import run_on
from tests_extend.harness.training import assert_same_training, gradient_error, oracle, train
from tests_extend.system_tests.te import MARKS

pytestmark = MARKS
TE = Case(te_spec=True, head_size=64, layers=1, lengths=(41,), steps=1, named_weights=True)
# On 3 ranks, the first has two heads and lends parts of one.
FOUR_HEADS = TE.but(heads=4, groups=4, hidden=11)
TWO, THREE = Parallel(2, sequence=True), Parallel(3, sequence=True)
ONE_DOCUMENT = {"batch": 1, "packs": (((41, 41),),)}
DOCUMENTS = {"batch": 1, "packs": (((20, 20), (3, 3), (18, 18)),)}
WITH_GAPS = {"batch": 1, "packs": (((17, 20), (3, 3), (16, 18)),)}
INPUTS = {
    "causal": {},
    "one document": ONE_DOCUMENT,
    "documents": DOCUMENTS,
    "documents with gaps": WITH_GAPS,
    "window": {"config": {"window_size": (3, 0)}},
    "documents and a window": DOCUMENTS | {"config": {"window_size": (3, 0)}},
    "sinks": {"config": {"softmax_type": "learnable"}},
    "one document and sinks": ONE_DOCUMENT | {"config": {"softmax_type": "learnable"}},
}
#: It drops nothing here, and yet takes the paths of dropout.
HARMLESS_DROPOUT = {"attention_dropout": 1e-9}


def assert_rounds_like_stock(run, case):
    """At most twice as far from float32 as stock in bf16 on one rank."""
    apart = case.but(documents="apart" if case.packs else None)
    stocks = gradient_error(oracle(apart.but(config=BF16)), oracle(apart))
    assert "UnalignedTEDotProductAttention" in run.classes
    assert gradient_error(run, oracle(apart)) <= 2 * stocks


def te_chose_a_fused_kernel():
    """Or it has not chosen again, since the calls went to torch."""
    from transformer_engine.pytorch.attention.dot_product_attention import _attention_backends

    return not _attention_backends["use_unfused_attention"]


@pytest.mark.parametrize("name", INPUTS)
def test_whole_heads(name):
    case = TE.but(**INPUTS[name])
    assert_rounds_like_stock(train(case.but(config=BF16), TWO), case)
    assert run_on(2, te_chose_a_fused_kernel) == [True] * 2


@pytest.mark.parametrize("dropout", [{}, HARMLESS_DROPOUT], ids=["", "dropout"])
@pytest.mark.parametrize("name", INPUTS)
def test_late_queries(name, dropout):
    case = FOUR_HEADS.but(**INPUTS[name])
    assert_rounds_like_stock(train_sharing(case.but(config=BF16 | dropout), THREE), case)


@pytest.mark.parametrize("name", ["causal", "documents"])
def test_dropout_on_more_ranks_than_heads(name):
    """Here the ranks of a head group must divide the queries, whatever that costs."""
    case = TE.but(heads=2, groups=1, hidden=11, **INPUTS[name])
    assert_rounds_like_stock(train(case.but(config=BF16 | HARMLESS_DROPOUT), THREE), case)


@pytest.mark.parametrize("environment", [{}, SHARE], ids=["whole heads", "late queries"])
@pytest.mark.parametrize("name", ["causal", "documents"])
def test_megatrons_default_dropout_acts_and_is_recomputed_alike(name, environment):
    case = FOUR_HEADS.but(**INPUTS[name]).but(config=BF16)
    parallel = Parallel(3, sequence=True, environment=environment)
    recomputed = {"recompute_granularity": "selective", "recompute_modules": ["core_attn"]}
    run = train(case.but(config={"attention_dropout": 0.1}), parallel)
    again = train(case.but(config={"attention_dropout": 0.1} | recomputed), parallel)
    assert run.losses == again.losses
    assert 10 * gradient_error(again, run) < gradient_error(train(case, parallel), run) < 1


@pytest.mark.parametrize("name", ["documents", "documents with gaps"])
def test_cut_documents_in_float32(name):
    """TE's unfused code takes the same call, and shows its values more exactly."""
    case = FOUR_HEADS.but(**INPUTS[name])
    assert_same_training(train_sharing(case, THREE), oracle(case.but(documents="apart")))


@torch.no_grad()
def error_of_generation(config):
    model, batch = model_and_batch(TE.but(lengths=(12,), config=BF16 | config))
    expected = logits_of(model.eval(), batch, runtime_gather_output=True)
    context, pieces = StaticInferenceContext(2, 12), []
    getattr(context, "config", context).materialize_only_last_token_logits = False
    for piece in (slice(0, 1), slice(1, 7), slice(7, 8), slice(8, 11), slice(11, 12)):
        context.sequence_len_offset = piece.start
        ids, positions = batch["input_ids"][:, piece], batch["position_ids"][:, piece]
        options = {"inference_context": context, "runtime_gather_output": True}
        pieces.append(model(ids, positions, None, **options))
    return ((torch.cat(pieces, 1) - expected).norm() / expected.norm()).item()


@pytest.mark.parametrize("name", ["causal", "window", "sinks"])
def test_generation(name):
    config = INPUTS[name].get("config", {}) | {"attention_dropout": 0.1}
    assert max(run_on(2, error_of_generation, config)) < 0.02


def graphs_for_new_packs(environment):
    os.environ.update(environment)
    case = FOUR_HEADS.but(batch=1, config=BF16)
    model, _ = model_and_batch(case)
    (graphs := sys.modules["transformer_engine_torch"].cudnn_graphs).clear()
    for tokens in range(30, 50):
        lengths = [tokens] if tokens % 2 else [tokens - 9, 9]
        batch = make_batch(case.but(lengths=(tokens,)), 0, 0) | _packing(lengths, lengths, False)
        model(**batch).sum().backward()
    return len(graphs)


@pytest.mark.skipif(not current_backend().is_host, reason="It asks the stand-in.")
@pytest.mark.parametrize("environment", [{}, SHARE], ids=["whole heads", "late queries"])
def test_new_lengths_build_no_new_graphs(environment):
    assert 0 < max(run_on(3, graphs_for_new_packs, environment)) <= 3
