"""The state of a pass holds under any `forward`, and ends with the pass."""

import gc
import inspect
import os
import sys
import types
import weakref
from collections import Counter
from contextlib import contextmanager, nullcontext

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core.inference import utils
from megatron.core.inference.contexts import StaticInferenceContext
from megatron.core.models.gpt.gpt_model import GPTModel

from mindspeed_tp.collectives import forward_context, sequence_length, sizes
from mindspeed_tp.layout import refusals
from mindspeed_tp.layout.reasons import Reason
from tests_extend.commons import assert_close
from tests_extend.harness.batches import make_batch
from tests_extend.harness.cases import EVEN, FULL_RECOMPUTE, MOE
from tests_extend.harness.direct import UNEVEN, assert_same_as_one_rank, model_and_batch
from tests_extend.unit_tests.common import DistributedTest

pytestmark = pytest.mark.parity
STOCK_ON_13 = EVEN.but(lengths=(13,))
both_cases = pytest.mark.parametrize("case", [UNEVEN, STOCK_ON_13], ids=["ours", "stock's"])


def model_forward(model, input_ids, position_ids, attention_mask, labels):
    """Written out, as frameworks do, with no call of Megatron's."""
    rows = model.embedding(input_ids, position_ids)
    length = model.rotary_pos_emb.get_rotary_seq_len(None, model.decoder, rows, model.config, None)
    rows = model.decoder(rows, attention_mask, rotary_pos_emb=model.rotary_pos_emb(length))
    return model.compute_language_model_loss(labels, model.output_layer(rows)[0])


def block_forward(block, hidden_states, attention_mask, rotary_pos_emb, **_):
    for layer in block.layers:
        hidden_states, _ = layer(hidden_states, attention_mask, rotary_pos_emb=rotary_pos_emb)
    return block.final_layernorm(hidden_states)


def with_own_forward(case, how):
    model, batch = model_and_batch(case)
    if how == "subclass":
        model.__class__ = type("Own", (GPTModel,), {"forward": model_forward})
    if how in ("rebound", "both rebound"):
        model.forward = types.MethodType(model_forward, model)
    if how in ("block rebound", "both rebound"):
        model.decoder.forward = types.MethodType(block_forward, model.decoder)
    return model, batch


def loss_with_own_forward(case, how):
    model, batch = with_own_forward(case, how)
    return model, model.forward(**batch) if how == "no hooks" else model(**batch)


@pytest.mark.parametrize(
    "case",
    [UNEVEN, STOCK_ON_13, UNEVEN.but(config=MOE | FULL_RECOMPUTE)],
    ids=["ours", "stock's", "recomputed experts"],
)
@pytest.mark.parametrize(
    "how", ["subclass", "rebound", "block rebound", "both rebound", "no hooks"]
)
def test_a_forward_of_the_users(case, how):
    assert_same_as_one_rank(loss_with_own_forward, case, how)


def with_a_row_in_front(case):
    model, batch = with_own_forward(case, "rebound")

    def prepend(embedding, inputs, rows):
        return torch.cat([torch.ones_like(rows[:1]), rows]) if dist.get_rank() == 0 else rows

    model.embedding.register_forward_hook(prepend)
    return model, model(**batch | {"labels": F.pad(batch["labels"], (1, 0))})


@both_cases
def test_a_forward_that_changes_the_rows(case):
    assert_same_as_one_rank(with_a_row_in_front, case)


@contextmanager
def calls_of(*functions):
    """Counts them under whatever name they were imported, but not Megatron's own calls."""
    watched, counts = {each.__code__ for each in functions}, Counter()

    def count(frame, event, _):
        if event == "call" and frame.f_code in watched:
            counts[frame.f_code.co_name] += not frame.f_back.f_globals["__name__"].startswith(
                "megatron"
            )

    sys.setprofile(count)
    try:
        yield counts
    finally:
        sys.setprofile(None)


class TestPasses(DistributedTest):
    @both_cases
    @pytest.mark.parametrize(
        ("how", "exchanges"), [("as it is", 0), ("block rebound", 0), ("both rebound", 3)]
    )
    def test_no_layer_exchanges_sizes(self, case, how, exchanges):
        model, batch = with_own_forward(case.but(layers=4), how)
        with calls_of(sizes.exchange_sizes) as counts:
            model(**batch).sum().backward()
        assert counts.total() == exchanges

    def test_an_even_model_takes_nothing_over_from_an_uneven_one(self):
        (actor, batch), (reference, even_batch) = model_and_batch(), model_and_batch(EVEN)
        reference.forward = types.MethodType(model_forward, reference)
        alone, loss, inside = reference(**even_batch), actor(**batch), []

        def run_reference(*_):
            with calls_of(sizes.exchange_sizes) as counts:
                inside.append(reference(**even_batch))
            assert not counts, counts

        actor.decoder.layers[0].register_forward_hook(run_reference)
        assert torch.equal(actor(**batch), loss)
        run_reference()
        assert [torch.equal(each, alone) for each in inside] == [True, True]

    @both_cases
    @pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
    def test_a_pass_that_fails_leaves_nothing_behind(self, case, error):
        def fail(*_):
            raise error

        model, _ = model_and_batch(case)
        shorter = make_batch(case.but(lengths=(7,)), 0, 0)
        outside, expected = forward_context.current(), model(**shorter)
        failing = model.decoder.layers[1].register_forward_hook(fail)
        with failing, pytest.raises(error):
            model(**make_batch(case, 0, 0))
        assert forward_context.current() is outside
        assert_close(model(**shorter), expected, tolerance=0)

    def test_a_model_inside_another_does_not_take_its_length(self):
        (actor, batch), (reference, _) = model_and_batch(), with_own_forward(UNEVEN, "rebound")
        shorter = make_batch(UNEVEN.but(lengths=(9,)), 0, 0)

        def forward(**_):
            with sequence_length(13):
                return reference(**shorter)

        actor.forward = forward
        assert torch.equal(actor(**batch), reference(**shorter))

    @both_cases
    @torch.no_grad()
    def test_the_last_tokens_logits_under_a_forward_of_the_users(self, case):
        model, batch = model_and_batch(case)
        expected = model.eval()(**batch | {"labels": None}, runtime_gather_output=True)[:, -1:]
        context = StaticInferenceContext(2, 13)
        getattr(context, "config", context).materialize_only_last_token_logits = True

        def forward(ids):
            rows, rope, *_ = model._preprocess(ids, None, inference_context=context)
            rows = model.decoder(rows, None, rotary_pos_emb=rope, inference_context=context)
            options = {"inference_context": context, "runtime_gather_output": True}
            return model._postprocess(rows, ids, None, None, rope, None, None, **options)

        model.forward, mode = forward, getattr(utils, "InferenceMode", None)
        with mode.active() if mode else nullcontext():
            assert_close(model(batch["input_ids"]), expected)

    def test_nothing_keeps_a_model_or_its_mask(self):
        model, batch = model_and_batch(UNEVEN.but(mask="causal", config=FULL_RECOMPUTE))
        model(**batch).sum().backward()
        references = weakref.ref(model), weakref.ref(batch["attention_mask"])
        del model, batch
        gc.collect()
        assert [each() for each in references] == [None, None]

    @pytest.mark.parametrize(
        "case", [UNEVEN, STOCK_ON_13, UNEVEN.but(config=MOE)], ids=["ours", "stock's", "experts"]
    )
    def test_a_second_pass_repeats_no_set_up(self, case):
        model, batch = model_and_batch(case)
        model(**batch).sum().backward()
        set_up = inspect.signature, inspect.Signature.bind, torch.nn.Module.named_modules
        with calls_of(*set_up, Reason.of_sequence, refusals.refused_settings) as counts:
            model(**batch).sum().backward()
        # The search for the decoder inside a user's wrapper starts, and ends at once.
        assert counts <= Counter(named_modules=2), counts

    def test_no_collective_reads_the_environment(self):
        model, batch = model_and_batch()
        expected = model(**batch)
        os.environ["MINDSPEED_TP_COLLECTIVES"] = "would be refused"
        assert torch.equal(model(**batch), expected)
