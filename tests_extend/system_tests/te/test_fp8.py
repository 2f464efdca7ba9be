"""FP8 on uneven shards. Its rounding is coarse, so the yardstick is stock's own equal shards."""

from functools import cache

import pytest
import torch
import torch.distributed as dist
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_with_transformer_engine_spec
from megatron.core.models.gpt.gpt_model import GPTModel

from mindspeed_tp import UnsupportedError
from mindspeed_tp.backends import current_backend
from tests_extend.commons import use_parallel
from tests_extend.harness.batches import make_batch
from tests_extend.harness.cases import FULL_RECOMPUTE, LLAMA, MLA, MOE, Case, Parallel
from tests_extend.harness.models import make_config, make_model, perturb
from tests_extend.harness.ranks import run_on
from tests_extend.harness.training import oracle, train
from tests_extend.system_tests.te import MARKS
from tests_extend.unit_tests.common import DistributedTest

lacks_fp8 = current_backend().device == "cuda" and torch.cuda.get_device_capability() < (8, 9)
pytestmark = [*MARKS, pytest.mark.skipif(lacks_fp8, reason="This GPU has no FP8.")]
# Stock needs a multiple of 16 tokens, so an odd length has a batch of 16.
FP8 = Case(
    te_spec=True,
    named_weights=True,
    hidden=32,
    head_size=16,
    ffn=144,
    lengths=(5,),
    batch=16,
    steps=2,
    config={"fp8": "hybrid", "fp8_amax_history_len": 4},
)
EXPERTS = MOE | {"moe_ffn_hidden_size": 144, "moe_shared_expert_intermediate_size": 176}
LATENT = MLA | {
    "q_lora_rank": 16,
    "kv_lora_rank": 16,
    "qk_head_dim": 16,
    "qk_pos_emb_head_dim": 16,
    "v_head_dim": 16,
}


def error(run, expected):
    """The largest in any gradient or parameter, over that tensor's largest entry."""
    assert run.gradients.keys() == expected.gradients.keys()
    return max(
        float((getattr(run, kind)[name] - tensor).abs().max() / tensor.abs().max())
        for kind in ("gradients", "final")
        for name, tensor in getattr(expected, kind).items()
    )


def stocks_error(case, tp):
    """Of the nearest case that divides."""
    widths = {name: 32 * tp for name in case.config if name.endswith(("ffn_hidden_size", "_size"))}
    even = case.but(
        heads=2 * tp, groups=tp, ffn=32 * tp, vocabulary=96, lengths=(tp,), batch=16, config=widths
    )
    return error(train(even, Parallel(tp, sequence=True, stock=True)), oracle(even))


def errors(case, parallel):
    """For several texts and weights. Another order of a float32 sum now and then rounds one value
    to the next FP8 number, on stock's shards too. A fault of ours would show in every draw."""
    for draw in range(6):
        drawn = case.but(vocabulary=case.vocabulary + draw)
        run = train(drawn, parallel)
        assert "UnalignedTERowParallelLinear" in run.classes
        yield error(run, oracle(drawn))


def assert_as_close_as_stock(case, parallel):
    stocks = cache(lambda: stocks_error(case, parallel.tp))
    assert any(each <= 2e-5 or each <= 2 * stocks() for each in errors(case, parallel))


@pytest.mark.parametrize(
    "config", [{}, EXPERTS, LLAMA | {"qk_layernorm": True}], ids=["dense", "MoE", "QK norm"]
)
@pytest.mark.parametrize(("heads", "groups", "tp"), [(9, 3, 2), (15, 5, 3), (7, 1, 4), (28, 4, 8)])
def test_delayed_scaling(heads, groups, tp, config):
    case = FP8.but(heads=heads, groups=groups, config=config)
    assert_as_close_as_stock(case, Parallel(tp, sequence=True))


ON_THREE = FP8.but(heads=10, groups=2, ffn=112)
FEATURES = {
    "mla": ON_THREE.but(config=LATENT),
    "mtp": ON_THREE.but(hidden=64, config={"mtp_num_layers": 1}),
    "sequential experts": ON_THREE.but(
        config=EXPERTS | {"moe_ffn_hidden_size": 80, "moe_grouped_gemm": False}
    ),
    "recomputed microbatches": ON_THREE.but(lengths=(5, 3), config=FULL_RECOMPUTE),
    "tokens in no unit": ON_THREE.but(lengths=(8,), batch=2),
    "heads in pairs": FP8.but(heads=14, groups=7, head_size=8),
    "current scaling": ON_THREE.but(config={"fp8_recipe": "tensorwise"}),
}


@pytest.mark.parametrize("name", FEATURES)
def test_features(name):
    assert_as_close_as_stock(FEATURES[name], Parallel(3, sequence=True))


def test_a_recomputed_mlp_with_biases_changes_nothing():
    selective = {"recompute_granularity": "selective", "recompute_modules": ["mlp"]}
    parallel = Parallel(2, sequence=True)
    assert error(train(FP8.but(config=selective), parallel), train(FP8, parallel)) <= 2e-5


def test_fp8_is_really_on():
    plain = FP8.but(config={"fp8": None})
    assert error(train(FP8, Parallel(2, sequence=True)), oracle(plain)) > 1e-2


@pytest.mark.parametrize("sequence", [False, True])
def test_a_number_of_tokens_that_stock_rejects(sequence):
    """Later tokens change nothing before them, and in the first pass all scales are 1."""
    ((expected,), (found, _)) = (
        run_on(1, first_losses, 16, False),
        run_on(2, first_losses, 13, sequence),
    )
    assert found == pytest.approx(expected, rel=2e-5)


def first_losses(length, sequence):
    model = make_model(FP8, make_config(FP8, use_parallel().size(), sequence))
    perturb([model], matrices=True)
    batch = make_batch(FP8.but(lengths=(16,), batch=1), 0, 0)
    losses = model(**{name: None if x is None else x[:, :length] for name, x in batch.items()})
    losses.sum().backward()
    return losses[0, :13].tolist()


class TestRanks(DistributedTest):
    world_size = 4

    def test_all_have_the_same_amax_slots_whatever_their_masks(self):
        from transformer_engine.pytorch.fp8 import FP8GlobalStateManager

        FP8GlobalStateManager.reset()
        group = use_parallel(2)
        model = make_model(FP8, make_config(FP8, 2, sequence=True))
        mask = "square" if dist.get_rank() < group.size() else None
        model(**make_batch(FP8.but(mask=mask), 0, 0)).sum().backward()
        scales = [
            part.fp8_meta[direction].scale.tolist()
            for part in model.modules()
            for direction in ("scaling_fwd", "scaling_bwd")
            if direction in getattr(part, "fp8_meta", ())
        ]
        dist.all_gather_object(of_all := [None] * 4, scales)
        assert len(scales) == 2 * 4 * FP8.layers
        assert all(each[0] != 1 for each in scales)
        assert of_all == [scales] * 4

    @pytest.mark.parametrize(
        ("case", "message"),
        [
            (FP8.but(ffn=48), r"multiple of 16, but .* ffn on 4 ranks is \(12, .*size of 3,"),
            (FP8.but(hidden=40), "the hidden size is 40. No tensor-parallel size"),
            (FP8.but(config={"fp8_recipe": "mxfp8"}), "delayed or tensorwise"),
            (FP8.but(config={"fp8_dot_product_attention": True}), "FP8 inside attention"),
            (FP8.but(te_spec=False), "FP8 on layers other than"),
        ],
    )
    def test_all_refuse_when_the_model_is_built(self, case, message):
        use_parallel()
        with pytest.raises(UnsupportedError, match=message):
            make_model(case, make_config(case, 4))

    def test_a_width_that_divides_into_no_units_is_cut_in_units(self):
        use_parallel()
        config = make_config(FP8.but(heads=8, groups=4, ffn=80), 4)
        model = GPTModel(config, get_gpt_layer_with_transformer_engine_spec(), 96, 8)
        assert sorted(model.tp_decision.layout.ffn.sizes) == [16, 16, 16, 32]
