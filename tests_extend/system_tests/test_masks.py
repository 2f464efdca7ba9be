"""Each type and form of mask, under the local spec and under Transformer Engine's (TE)."""

from types import SimpleNamespace

import pytest
import torch
from megatron.core.inference.contexts import StaticInferenceContext
from megatron.core.transformer.enums import AttnMaskType

from mindspeed_tp import UnsupportedError
from mindspeed_tp.backends.libraries import has_te
from mindspeed_tp.collectives import forward_context
from mindspeed_tp.layers.unfused_attention import LocalAttentionForTE
from mindspeed_tp.ops.pass_cache import cached_for
from tests_extend.commons import assert_close
from tests_extend.harness.cases import EVEN, Parallel
from tests_extend.harness.causality import assert_causal, is_causal
from tests_extend.harness.direct import UNEVEN, assert_same_as_one_rank, logits_of, model_and_batch
from tests_extend.harness.te_attention import UNREADABLE
from tests_extend.harness.training import (
    assert_matches_one_rank,
    assert_same_training,
    oracle,
    train,
)
from tests_extend.unit_tests.common import DistributedTest

pytestmark = [pytest.mark.parity, pytest.mark.by_version]
without_te = pytest.mark.skipif(has_te(), reason="TE is installed")
SP = Parallel(2, sequence=True)
TE = UNEVEN.but(te_spec=True, steps=1)
# The unaligned layers refuse this option, so TE's spec falls back to stock's local layers.
FALLBACK = EVEN.but(te_spec=True, steps=1, config={"moe_token_dropping": True})
READABLE = ["causal", "open", "no padding", "right padding", "keys only", "square", "random"]


def check(case, parallel=SP):
    run = assert_matches_one_rank(case, parallel)
    if is_causal(case):
        assert_causal(case, parallel)
    return run


@without_te
@pytest.mark.parametrize("mask", [None, *READABLE, "dummy", *UNREADABLE])
@pytest.mark.parametrize("case", [TE, FALLBACK], ids=["our layers", "stock's local layers"])
def test_tes_causal_type_stays_causal(case, mask):
    assert check(case.but(mask=mask)).unaligned == (case is TE)


@without_te
@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("case", [TE, EVEN.but(te_spec=True, steps=1)], ids=["uneven", "even"])
def test_a_mask_of_real_tokens_is_ignored(case, batch):
    case = case.but(batch=batch)
    stock = oracle(case.but(te_spec=False))
    assert_same_training(train(case.but(mask="real tokens"), SP), stock)


@without_te
@pytest.mark.parametrize("mask", [None, "keys only", "random"])
@pytest.mark.parametrize("kind", [each.name for each in AttnMaskType if each.name != "causal"])
def test_tes_other_types(kind, mask):
    check(TE.but(mask_type=kind, mask=mask))


@without_te
@pytest.mark.parametrize("mask", [None, "keys only"])
@pytest.mark.parametrize("case", [TE, FALLBACK], ids=["our layers", "stock's local layers"])
def test_tes_causal_type_cuts_a_window_short(case, mask):
    check(case.but(mask=mask, config={"window_size": (3, 2)}))


@without_te
@pytest.mark.parametrize("mask", ["left padding", "keep", "square"])
def test_tes_masks_with_context_parallelism(mask):
    check(TE.but(mask=mask, lengths=(12,), config={"softmax_type": "learnable"}), Parallel(2, cp=2))


@pytest.mark.parametrize("kind", [each.name for each in AttnMaskType])
@pytest.mark.parametrize("case", [UNEVEN, EVEN], ids=["our layers", "stock's layers"])
@pytest.mark.parametrize("mask", [None, "keys only"])
def test_types_under_the_local_spec(case, kind, mask):
    check(case.but(mask_type=kind, mask=mask, steps=1))


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"config": {"window_size": (3, 2), "softmax_type": "learnable"}},
        pytest.param({"te_spec": True}, marks=without_te),
        pytest.param({"te_spec": True, "mask_type": "arbitrary"}, marks=without_te),
    ],
    ids=["local", "a window and sinks", "TE's causal type", "TE's arbitrary type"],
)
def test_document_lengths_mean_what_their_matrix_means(changes):
    case = UNEVEN.but(mask="documents", batch=3, lengths=(12,), steps=1, **changes)
    assert_matches_one_rank(case, Parallel(2, cp=2, sequence=True))


@without_te
def test_one_rank_alone_may_look_at_the_loaders_mask():
    case = UNEVEN.but(mask="documents, read on rank 0", lengths=(12,), steps=1, te_spec=True)
    assert_matches_one_rank(case, Parallel(2, cp=2, sequence=True))


@pytest.mark.parametrize("te_spec", [False, True])
@pytest.mark.parametrize("kind", ["padding_causal", "causal_bottom_right"])
def test_causal_types_when_packed(kind, te_spec):
    case = UNEVEN.but(batch=1, steps=1)
    run = train(case.but(documents="padded", mask_type=kind, te_spec=te_spec), SP)
    assert_same_training(run, oracle(case.but(documents="apart")))


def edit_between_layers(how):
    model, batch = model_and_batch(UNEVEN.but(mask="causal"))
    mask = batch["attention_mask"]

    def edit(*_):
        {"in place": mask, "data": mask.data}[how][..., 2:, 1] = True

    model.decoder.layers[1].register_forward_pre_hook(edit)
    with torch.no_grad():  # Stock's backward pass needs the first layer's mask unedited.
        return model, logits_of(model, batch, runtime_gather_output=True)


@pytest.mark.parametrize("how", ["in place", "data"])
def test_a_mask_that_is_edited_between_two_layers(how):
    if how == "data" and not torch.zeros(()).cuda().is_cpu:
        pytest.skip("on a device, torch's own record of edits decides")
    assert_same_as_one_rank(edit_between_layers, how)


def test_a_mask_on_a_device_is_read_again_only_after_an_edit():
    class OnADevice(torch.Tensor):
        is_cpu = False

    mask = torch.zeros(3).as_subclass(OnADevice)
    with forward_context.changed(cache={}):
        assert cached_for([mask], "sum", lambda: 1) == 1
        assert cached_for([mask.detach()], "sum", lambda: 2) == 1
        mask[0] = 1
        assert cached_for([mask], "sum", lambda: 3) == 3
        with torch.inference_mode():
            unversioned = mask.clone()
        assert [cached_for([unversioned], "sum", lambda n=n: n) for n in (4, 5)] == [4, 5]


@without_te
class TestCalls(DistributedTest):
    @pytest.mark.parametrize("case", [TE, FALLBACK, UNEVEN, EVEN])
    def test_a_causal_type_given_with_the_call(self, case):
        expected = logits_of(*model_and_batch(case))
        model, batch = model_and_batch(case.but(mask_type="padding"))
        assert not torch.allclose(logits_of(model, batch), expected)
        for layer in model.decoder.layers:
            layer.self_attention.attn_mask_type = AttnMaskType.padding_causal
        assert_close(logits_of(model, batch), expected)

    @pytest.mark.parametrize("case", [TE, FALLBACK], ids=["our layers", "stock's local layers"])
    @torch.no_grad()
    def test_a_prompt_in_pieces_stays_causal(self, case):
        model, batch = model_and_batch(case.but(lengths=(12,)))
        expected = logits_of(model.eval(), batch, runtime_gather_output=True)
        context, ids = StaticInferenceContext(2, 12), batch["input_ids"]
        getattr(context, "config", context).materialize_only_last_token_logits = False
        for start, stop in ((0, 6), (6, 12)):
            context.sequence_len_offset = start
            options = {"inference_context": context, "runtime_gather_output": True}
            logits = model(ids[:, start:stop], None, None, **options)
            assert_close(logits, expected[:, start:stop])

    def test_the_fallback_is_stocks_attention(self):
        model, _ = model_and_batch(FALLBACK)
        assert type(model.decoder.layers[0].self_attention.core_attention) is LocalAttentionForTE

    @pytest.mark.parametrize("kind", ["padding", "padding_causal"])
    @pytest.mark.parametrize("mask", UNREADABLE)
    def test_padding_types_refuse_what_they_cannot_honour(self, kind, mask):
        model, batch = model_and_batch(TE.but(mask_type=kind, mask=mask))
        with pytest.raises(UnsupportedError, match=rf"{kind}, an attention_mask .* Give None"):
            model(**batch)

    @pytest.mark.parametrize(
        ("lengths", "matrix", "sign"),
        [
            ((13, 12), False, "every token of one sample"),
            ((13, 12), True, "every token of one sample"),
            ((11, 12), True, "none of the future"),
        ],
    )
    def test_masks_of_what_to_keep_in_a_padded_batch(self, lengths, matrix, sign):
        model, batch = model_and_batch(TE)
        keep = torch.arange(13) < torch.tensor(lengths)[:, None, None, None]
        keep = keep & torch.ones(13, 13).bool().tril() if matrix else keep
        with pytest.raises(UnsupportedError, match=sign):
            model(**batch | {"attention_mask": keep.cuda()})

    def test_shapes_that_have_two_readings(self):
        model, batch = model_and_batch(TE.but(batch=4, lengths=(4,), mask="real tokens"))
        with pytest.raises(UnsupportedError, match=r"\[batch, keys\] or \[queries, keys\]"):
            model(**batch)
        with pytest.raises(UnsupportedError, match="the batch or with the heads"):
            model(**batch | {"attention_mask": batch["attention_mask"][:, None]})

    def test_a_packed_sequence_refuses_a_mask_that_would_matter(self):
        model, _ = model_and_batch(TE.but(mask_type="arbitrary"))
        core, ones = (
            model.decoder.layers[0].self_attention.core_attention,
            torch.ones(3, 5, 8).cuda(),
        )
        with pytest.raises(UnsupportedError, match="packed sequence takes no attention_mask"):
            core(ones, ones, ones, ones.bool(), packed_seq_params=SimpleNamespace(qkv_format="thd"))

    def test_a_type_that_is_none_of_megatrons(self):
        model, batch = model_and_batch()
        model.decoder.layers[0].self_attention.attn_mask_type = "causal"
        with pytest.raises(UnsupportedError, match="attn_mask_type is 'causal'"):
            model(**batch)
