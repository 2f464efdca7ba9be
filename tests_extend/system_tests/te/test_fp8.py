"""FP8 on uneven shards, against stock on one rank. Each case has one fixed text and model."""

from contextlib import nullcontext
from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_with_transformer_engine_spec
from megatron.core.models.gpt.gpt_model import GPTModel

from mindspeed_tp import UnsupportedError
from mindspeed_tp.backends import current_backend
from mindspeed_tp.layers.state import decision_of
from tests_extend.commons import use_parallel
from tests_extend.harness import shards
from tests_extend.harness.batches import make_batch
from tests_extend.harness.cases import FULL_RECOMPUTE, LLAMA, MLA, MOE, Case, Parallel
from tests_extend.harness.models import make_config, make_model, perturb
from tests_extend.harness.ranks import run_on
from tests_extend.harness.training import Trainer, set_up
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
    vocabulary=101,  # a prime, which no TP size divides
    lengths=(5,),
    batch=16,
    steps=2,
    config={"fp8": "hybrid", "fp8_amax_history_len": 4},
)
ONE_RANK = Parallel(stock=True)
EXPERTS = MOE | {"moe_ffn_hidden_size": 144, "moe_shared_expert_intermediate_size": 176}
LATENT = MLA | {
    "q_lora_rank": 16,
    "kv_lora_rank": 16,
    "qk_head_dim": 16,
    "qk_pos_emb_head_dim": 16,
    "v_head_dim": 16,
}
# With scales of 1, float32 holds the sums of FP8's products almost exactly, in any order. A GPU
# keeps fewer bits of them.
FIRST_STEP = 2e-5 if current_backend().device == "cpu" else 0.1
# Later, another order of a sum now and then rounds a value to the next FP8 number. That was seen to
# move a gradient by up to 0.05 of its norm, while other scales move it by 0.2.
LATER_STEP = 0.1


class Step(NamedTuple):
    gradients: dict
    #: Delayed scaling's factors for the next step, by module and direction.
    scales: dict


def scales_of(model):
    return {
        f"{name} {direction}": part.fp8_meta[direction].scale.tolist()
        for name, part in model.named_modules()
        for direction in ("scaling_fwd", "scaling_bwd")
        if hasattr(getattr(part, "fp8_meta", {}).get(direction), "scale")
    }


def steps_on_rank(case, parallel):
    with set_up(case, parallel):
        trainer, steps = Trainer(case, parallel), []
        (model,) = trainer.chunks
        classes = {type(part).__name__ for part in model.modules()}
        assert parallel.stock or "UnalignedTERowParallelLinear" in classes
        for step in range(case.steps):
            trainer.backward(step)
            gradients = shards.snapshot([model], lambda each: getattr(each, "main_grad", None))
            steps.append(Step(gradients, scales_of(model)))
            trainer.update()
        return steps


def steps_of(case, parallel=ONE_RANK):
    """The first step has scales of 1. Only the second shows how they were reduced."""
    steps = []
    for of_ranks in zip(*run_on(parallel.world_size, steps_on_rank, case, parallel), strict=True):
        assert all(each.scales == of_ranks[0].scales for each in of_ranks), "The scales differ."
        steps.append(Step(shards.assemble(each.gradients for each in of_ranks), of_ranks[0].scales))
    return steps


def errors(steps, expected):
    """For each step, the worst error of any gradient, over that gradient's own norm."""
    found = []
    for (ours, _), (theirs, _) in zip(steps, expected, strict=True):
        assert ours.keys() == theirs.keys()
        found.append(max(float((ours[name] - x).norm() / x.norm()) for name, x in theirs.items()))
    return found


def assert_like_one_rank(case, parallel):
    ours, theirs = steps_of(case, parallel), steps_of(case)
    first, second = errors(ours, theirs)
    assert first <= FIRST_STEP
    assert second <= LATER_STEP
    assert ours[0].scales
    for name, scales in ours[0].scales.items():
        assert scales == pytest.approx(theirs[0].scales[name], rel=FIRST_STEP), name
    return ours


@pytest.mark.parametrize(
    "config", [{}, EXPERTS, LLAMA | {"qk_layernorm": True}], ids=["dense", "MoE", "QK norm"]
)
@pytest.mark.parametrize(("heads", "groups", "tp"), [(9, 3, 2), (15, 5, 3), (7, 1, 4), (28, 4, 8)])
def test_delayed_scaling(heads, groups, tp, config):
    case = FP8.but(heads=heads, groups=groups, config=config)
    assert_like_one_rank(case, Parallel(tp, sequence=True))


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
}


@pytest.mark.parametrize("name", FEATURES)
def test_features(name):
    assert_like_one_rank(FEATURES[name], Parallel(3, sequence=True))


class LargeBiases:
    """A norm turns a row of zeros into its bias. Here that is larger than any token's output."""

    def __init__(self, is_watched):
        self.is_watched = is_watched

    def in_this_process(self):
        return nullcontext()

    def apply_to(self, model):
        model.embedding.word_embeddings.weight.data[:, 0] = -50  # normalised, about -5.5
        for name, parameter in model.named_parameters():
            if name.endswith("layer_norm_bias"):
                parameter.data[0] = 6
        if self.is_watched:
            model.decoder.layers[0].register_forward_hook(lambda *_: None)


@pytest.mark.parametrize("is_watched", [False, True], ids=["padded once", "in each linear"])
@pytest.mark.parametrize("config", [{}, LATENT], ids=["GQA", "MLA"])
def test_spare_rows_change_no_scale(config, is_watched):
    case = ON_THREE.but(config=config, program=LargeBiases(is_watched))
    padded = {"MINDSPEED_TP_COLLECTIVES": "padded"}
    assert_like_one_rank(case, Parallel(3, sequence=True, environment=padded))


def test_current_scaling():
    """Each shard has its own scale, as in stock, so the yardstick is stock's on equal shards."""
    case = ON_THREE.but(config={"fp8_recipe": "tensorwise"})
    even = case.but(heads=6, groups=3, ffn=96, vocabulary=96, lengths=(6,))
    ours, stocks = (
        max(errors(steps_of(each, Parallel(3, sequence=True, stock=stock)), steps_of(each)))
        for each, stock in ((case, False), (even, True))
    )
    assert ours <= min(1.5 * stocks, 0.3)


def test_a_recomputed_mlp_with_biases_changes_nothing():
    selective = {"recompute_granularity": "selective", "recompute_modules": ["mlp"]}
    parallel = Parallel(2, sequence=True)
    recomputed = steps_of(FP8.but(config=selective), parallel)
    assert max(errors(recomputed, steps_of(FP8, parallel))) <= 2e-5


def test_fp8_is_really_on():
    plain = FP8.but(config={"fp8": None})
    assert min(errors(steps_of(FP8, Parallel(2, sequence=True)), steps_of(plain))) > LATER_STEP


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
            (FP8.but(config={"fp8_recipe": "mxfp8"}), "multiple of 32, but"),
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
        assert sorted(decision_of(model).layout["ffn"].sizes) == [16, 16, 16, 32]
