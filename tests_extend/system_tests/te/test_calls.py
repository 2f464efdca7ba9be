"""What reaches TE, and what a user's program finds."""

from contextlib import contextmanager

import pytest
import torch
from megatron.core.extensions import transformer_engine as te
from megatron.core.inference.contexts import StaticInferenceContext
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_with_transformer_engine_spec
from megatron.core.models.gpt.gpt_model import GPTModel
from megatron.core.tensor_parallel import RowParallelLinear
from megatron.core.transformer.spec_utils import ModuleSpec

from mindspeed_tp import UnsupportedError
from mindspeed_tp.layers.sharded import config_with
from mindspeed_tp_patches.engine import versions
from tests_extend.commons import assert_close, use_parallel
from tests_extend.harness.batches import _packed, make_batch
from tests_extend.harness.cases import EVEN, MLA, MOE, Case
from tests_extend.harness.direct import assert_same_as_one_rank, logits_of, model_and_batch
from tests_extend.harness.logs import logged_lines
from tests_extend.harness.models import make_config, make_model, perturb
from tests_extend.system_tests.te import MARKS
from tests_extend.unit_tests.common import DistributedTest

pytestmark = MARKS
TE = Case(te_spec=True, layers=1)


@contextmanager
def calls_of_attention():
    """Of TE's own class, below Megatron's: each one's window, mask and named arguments."""
    kind, calls = te.TEDotProductAttention.__base__, []
    forward = kind.forward

    def watched(module, query, key, value, mask, **options):
        calls.append((module.window_size, mask, options))
        return forward(module, query, key, value, mask, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kind, "forward", watched)
        yield calls


class TestAttention(DistributedTest):
    @pytest.mark.parametrize(
        ("case", "expected"),
        [
            (TE, ("causal", (-1, 0))),
            (TE.but(mask="causal"), ("causal", (-1, 0))),
            (TE.but(mask="real tokens"), ("causal", (-1, 0))),
            (TE.but(mask="no padding", mask_type="padding"), ("no_mask", (-1, -1))),
            (TE.but(mask="causal", mask_type="arbitrary"), ("causal", (-1, 0))),
            (TE.but(config={"window_size": (3, 1)}), ("causal", (3, 0))),
            (TE.but(mask="square"), None),  # as --reset-attention-mask makes it
            (TE.but(mask="left padding"), None),
            (TE.but(mask="keys only", mask_type="padding"), None),
        ],
    )
    def test_te_is_never_given_a_mask(self, case, expected):
        model, batch = model_and_batch(case)
        with calls_of_attention() as calls:
            model(**batch)
        found = [(options["attn_mask_type"], window) for window, _, options in calls]
        assert found == ([expected] if expected else [])
        assert all(mask is None for _, mask, _ in calls)

    def test_a_packed_sequence_reaches_te_with_no_gaps(self):
        model, batch = model_and_batch(TE.but(batch=1))
        with calls_of_attention() as calls:
            model(**_packed(batch, padded=True))
        ((_, mask, options),) = calls
        assert (mask, options["cu_seqlens_q_padded"]) == (None, None)
        assert options["attn_mask_type"] == "padding_causal"
        assert options["cu_seqlens_q"].tolist() == [0, 12, 24, 36]

    @torch.no_grad()
    def test_a_prompt_in_pieces(self):
        model, batch = model_and_batch(TE.but(lengths=(12,)))
        expected = logits_of(model.eval(), batch, runtime_gather_output=True)
        context = StaticInferenceContext(2, 12)
        getattr(context, "config", context).materialize_only_last_token_logits = False
        for piece in (slice(0, 7), slice(7, 11), slice(11, 12)):
            context.sequence_len_offset = piece.start
            ids, positions = batch["input_ids"][:, piece], batch["position_ids"][:, piece]
            logits = model(
                ids, positions, None, inference_context=context, runtime_gather_output=True
            )
            assert_close(logits, expected[:, piece])

    def test_one_line_says_where_te_cannot_serve(self):
        use_parallel()
        with logged_lines() as lines:
            model = make_model(TE.but(layers=2), make_config(TE, 2, deterministic_mode=True))
        assert not any(isinstance(part, te.TEDotProductAttention) for part in model.modules())
        assert len(lines) == (torch.distributed.get_rank() == 0)
        assert all("torch's attention, for deterministic_mode" in line for line in lines)


def with_edited_spec(case, edit):
    ranks = use_parallel().size()
    latent = case.config.get("multi_latent_attention", False)
    spec = get_gpt_layer_with_transformer_engine_spec(
        qk_layernorm=latent, multi_latent_attention=latent
    )
    parts = spec.submodules.self_attention.submodules
    if edit == "a local layer":
        parts.linear_proj = RowParallelLinear
    elif edit == "options":
        parts.linear_qkv = ModuleSpec(parts.linear_qkv)
        parts.core_attention = ModuleSpec(parts.core_attention, {"attention_dropout": 0.0})
    elif edit == "split down-projections":
        parts.linear_q_down_proj = parts.linear_kv_down_proj = te.TEColumnParallelLinear
    elif edit == "a subclass":
        parts.linear_proj = type("Own", (parts.linear_proj,), {})
    model = GPTModel(make_config(case, ranks, ranks > 1), spec, case.vocabulary, 13).cuda()
    perturb([model], matrices=True)
    return model, model(**make_batch(case, 0, 0))


@pytest.mark.parametrize(
    ("case", "edit"),
    [
        (TE, "a local layer"),
        (TE, "a subclass"),
        (TE.but(config={"attention_dropout": 0.5}), "options"),
        (TE.but(config=MLA), "split down-projections"),
    ],
)
def test_an_edited_spec_of_known_classes(case, edit):
    assert_same_as_one_rank(with_edited_spec, case, edit)


class TestModels(DistributedTest):
    @pytest.mark.parametrize(
        "config",
        [{"qk_layernorm": True, "softmax_type": "learnable"}, MLA | MOE | {"mtp_num_layers": 1}],
    )
    def test_our_own_layers_have_tes_names_in_tes_order(self, config):
        use_parallel()
        case, found = TE.but(config=config), []
        for forced in "01":
            with pytest.MonkeyPatch.context() as patch:
                patch.setenv("MINDSPEED_TP_FORCE", forced)
                model = make_model(case, make_config(case, 2))
            parameters = [(name, each.shape) for name, each in model.named_parameters()]
            found.append((parameters, model.sharded_state_dict().keys()))
        assert found[0][0] == found[1][0]
        assert found[0][1] == found[1][1], found[0][1] ^ found[1][1]

    def test_the_classes_are_tes(self):
        model, _ = model_and_batch(TE.but(config=MOE))
        attention, experts = (
            model.decoder.layers[0].self_attention,
            model.decoder.layers[0].mlp.experts,
        )
        assert isinstance(attention.linear_qkv, te.TELayerNormColumnParallelLinear)
        assert isinstance(attention.core_attention, te.TEDotProductAttention)
        assert isinstance(attention.linear_proj, te.TERowParallelLinear)
        assert isinstance(experts.linear_fc1, te.TEColumnParallelGroupedLinear)
        assert isinstance(experts.linear_fc2, te.TERowParallelGroupedLinear)

    @pytest.mark.skipif(not versions.MLA_ROPE_KERNEL_OVERRUNS.hold(), reason="The kernel is right.")
    @pytest.mark.parametrize(("heads", "fused"), [(9, False), (12, False), (8, True), (3, True)])
    def test_mlas_rope_kernel_gets_only_heads_that_fill_its_blocks(self, heads, fused):
        use_parallel()
        case = EVEN.but(te_spec=True, heads=heads, config=MLA)
        config = config_with(make_config(case, 2), apply_rope_fusion=True)
        assert make_model(case, config).config.apply_rope_fusion == fused

    def test_overlap_is_refused_on_an_uneven_sequence(self):
        model, batch = model_and_batch(EVEN.but(te_spec=True, lengths=(13,)))
        model.config.tp_comm_overlap = True
        with pytest.raises(UnsupportedError, match="tp_comm_overlap=True"):
            model(**batch)
