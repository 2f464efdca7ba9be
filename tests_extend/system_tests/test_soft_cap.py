"""Capped attention logits, against stock's own cap on one rank."""

import pytest
from megatron.core.transformer import TransformerConfig

from tests_extend.harness.cases import Case, Parallel
from tests_extend.harness.load_balancing import train_sharing
from tests_extend.harness.ranks import run_on
from tests_extend.harness.training import aimed, assert_same_training, oracle, train
from tests_extend.harness.user_programs import Program

has_cap = hasattr(TransformerConfig, "attn_logit_softcapping")
pytestmark = [
    pytest.mark.parity,
    pytest.mark.by_version,
    pytest.mark.skipif(not has_cap, reason="Megatron has no cap"),
]
BASE = Case(layers=1, steps=2, config={"attn_logit_softcapping": 0.5})
TWO = Parallel(2, sequence=True)

KINDS = {
    "several blocks": BASE.but(lengths=(301,), batch=1),
    "several blocks under a mask": BASE.but(lengths=(301,), mask="per head"),
    "not causal": BASE.but(mask_type="no_mask"),
    "a window": BASE.but(config={"window_size": (4, 0)}),
    "blind queries": BASE.but(mask="left padding"),
}


@pytest.mark.parametrize("kind", KINDS)
def test_kinds(kind):
    assert_same_training(train(KINDS[kind], TWO), oracle(KINDS[kind]))


def test_shared_work_of_packed_documents():
    case = BASE.but(heads=3, groups=3, hidden=11, lengths=(40,), batch=1, documents="packed")
    assert_same_training(train_sharing(case, TWO), oracle(case.but(documents="apart")))


def test_a_hook_on_the_softmax():
    program = Program("hook", "decoder.layers.*.self_attention.core_attention.scale_mask_softmax")
    (case,) = run_on(1, aimed, BASE.but(program=program))
    assert_same_training(train(case, TWO), oracle(case))


def test_sinks_are_refused():
    with pytest.raises(RuntimeError, match="Capped attention logits with ALiBi, sinks"):
        train(BASE.but(config={"softmax_type": "learnable"}), TWO)
