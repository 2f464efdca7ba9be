"""Logits and losses, as users' own code reads and computes them."""

import copy
import gc
from types import MethodType

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core import tensor_parallel
from megatron.core.tensor_parallel.utils import VocabUtility

from mindspeed_tp import UnsupportedError
from mindspeed_tp.extras import Extras
from mindspeed_tp.layers import cross_entropy
from mindspeed_tp_patches.shards import gpt_parts
from tests_extend.commons import assert_close
from tests_extend.harness.cases import BF16, EVEN, FP16, Case, Parallel
from tests_extend.harness.direct import UNEVEN, assert_same_as_one_rank, logits_of, model_and_batch
from tests_extend.harness.ranks import run_on
from tests_extend.harness.training import aimed, assert_matches_one_rank
from tests_extend.harness.user_programs import Program
from tests_extend.unit_tests.common import DistributedTest

pytestmark = [pytest.mark.parity, pytest.mark.by_version]
both_cases = pytest.mark.parametrize("case", [UNEVEN, EVEN], ids=["our layers", "stock's layers"])
# On 4 ranks its vocabulary is cut as 16, 16, 9, 0, so two ranks have spare columns.
SMALL = UNEVEN.but(vocabulary=41, groups=9, head_size=6)
TIED = {"share_embeddings_and_output_weights": True}
scatter = tensor_parallel.scatter_to_tensor_model_parallel_region
gather = tensor_parallel.gather_from_tensor_model_parallel_region
by_width = VocabUtility.vocab_range_from_per_partition_vocab_size
by_size = VocabUtility.vocab_range_from_global_vocab_size


def summed(term):
    return tensor_parallel.reduce_from_tensor_model_parallel_region(term)


def loss_of_gathered(case, width, patched=False):
    """With a learned temperature, whose gradient needs all the logits."""
    model, batch = model_and_batch(case)
    model.temperature = torch.nn.Parameter(torch.tensor(1.5).cuda())
    logits = logits_of(model, batch, runtime_gather_output=True).transpose(0, 1)
    trimmed = (logits[..., :width] / model.temperature).contiguous()
    labels = batch["labels"] % width
    labels[0, 0] = case.vocabulary - 1  # padding, which a script masks afterwards
    with pytest.MonkeyPatch.context() as patch:
        if patched:
            # Newer versions keep the function on the model.
            owner = model if hasattr(model, "vocab_parallel_cross_entropy") else tensor_parallel
            plain = owner.vocab_parallel_cross_entropy

            def doubled(*args, **kwargs):
                return 2 * plain(*args, **kwargs)

            patch.setattr(owner, "vocab_parallel_cross_entropy", doubled)
        return model, model.compute_language_model_loss(labels, trimmed)


@pytest.mark.parametrize(
    ("case", "width", "patched"),
    [
        *((UNEVEN, width, False) for width in (101, 97, 80)),
        *((EVEN, width, False) for width in (96, 93)),
        (UNEVEN, 97, True),
        (EVEN, 93, True),
    ],
)
def test_gathered_and_trimmed_logits(case, width, patched):
    assert_same_as_one_rank(loss_of_gathered, case, width, patched)


def loss_of_other_shards(vocabularies, more_columns):
    """The second model has gathered its logits, and the first takes the loss of its shards."""
    first, _ = model_and_batch(EVEN.but(vocabulary=vocabularies[0]))
    model, batch = model_and_batch(EVEN.but(vocabulary=vocabularies[1]))
    if not more_columns:
        logits_of(model, batch, runtime_gather_output=True)
    logits = F.pad(logits_of(model, batch), (0, more_columns // dist.get_world_size()))
    labels = batch["labels"] % 7
    return model, first.compute_language_model_loss(labels, logits.transpose(0, 1).contiguous())


@pytest.mark.parametrize(
    ("vocabularies", "more_columns"), [((30, 36), 0), ((36, 30), 0), ((96, 96), 4)]
)
def test_shards_of_another_width_are_still_shards(vocabularies, more_columns):
    assert_same_as_one_rank(loss_of_other_shards, vocabularies, more_columns)


def loss_of_a_repeated_head(case):
    model, batch = model_and_batch(case)
    weight, generator = model.output_layer.weight.data, torch.Generator().manual_seed(0)
    half = torch.randn(case.vocabulary // 2, case.hidden, generator=generator)
    weight.copy_(half.repeat(len(weight) // len(half), 1))
    return model, model(**batch | {"labels": batch["labels"] % 7})


@pytest.mark.parametrize("case", [UNEVEN.but(vocabulary=102), EVEN], ids=["ours", "stock's"])
def test_shards_with_equal_values_are_still_shards(case):
    assert_same_as_one_rank(loss_of_a_repeated_head, case)


def loss_of_own_head(case, through_the_model):
    model, batch = model_and_batch(case)
    model.head = tensor_parallel.ColumnParallelLinear(
        case.hidden, 7, config=model.config, init_method=model.config.init_method, bias=False
    ).cuda()

    def postprocess(hidden_states, labels, **_):
        logits, _ = model.head(hidden_states)
        if through_the_model:
            return model.compute_language_model_loss(labels % 7, logits)
        return tensor_parallel.vocab_parallel_cross_entropy(
            logits.clone(), labels.t().contiguous() % 7
        )

    model._postprocess = postprocess
    return model, model(**batch)


@both_cases
@pytest.mark.parametrize("through_the_model", [False, True])
def test_a_head_of_ones_own(case, through_the_model):
    assert_same_as_one_rank(loss_of_own_head, case, through_the_model)


def ban_a_token_on_its_rank(case):
    """So that the ranks' tensors have different histories."""
    model, batch = model_and_batch(case)
    logits = logits_of(model, batch)
    if dist.get_rank() == 0:
        logits = logits.index_fill(-1, torch.tensor([3]).cuda(), -9.0)
    loss = model.compute_language_model_loss(batch["labels"], logits.transpose(0, 1).contiguous())
    return model, loss + gather(logits).sin().mean(-1)


@both_cases
def test_logits_that_one_rank_has_edited(case):
    assert_same_as_one_rank(ban_a_token_on_its_rank, case)


def log_probability_and_entropy(logits, labels, start):
    """As code for reinforcement learning takes them, at a temperature."""
    logits = logits / 0.7
    is_label = labels[..., None] == start + torch.arange(logits.size(-1)).cuda()
    total = summed(logits.exp().sum(-1))
    entropy = total.log() - summed((logits.exp() * logits).sum(-1)) / total
    return summed((logits * is_label).sum(-1)) - total.log() + entropy


def log_probabilities(case, find_start):
    model, batch = model_and_batch(case)
    logits, rank, ranks = logits_of(model, batch), dist.get_rank(), dist.get_world_size()
    if find_start == "by the weight's rows":
        logits = logits[..., : len(model.output_layer.weight)]
    start = {
        "rank x width": rank * logits.size(-1),
        "by size": by_size(case.vocabulary, rank, ranks)[0],
    }.get(find_start, by_width(logits.size(-1), rank, ranks)[0])
    return model, log_probability_and_entropy(logits, batch["labels"], start)


@pytest.mark.parametrize(("case", "ranks"), [(UNEVEN, 3), (SMALL, 4)])
@pytest.mark.parametrize(
    "find_start", ["rank x width", "by width", "by size", "by the weight's rows"]
)
def test_a_shards_first_token(case, ranks, find_start):
    assert_same_as_one_rank(log_probabilities, case, find_start, ranks=ranks)


def loss_by_rank_and_width(model, labels, logits):
    start = dist.get_rank() * logits.size(-1)
    return log_probability_and_entropy(logits.transpose(0, 1), labels, start)


def with_own_loss(case):
    model, batch = model_and_batch(case)
    model.compute_language_model_loss = MethodType(loss_by_rank_and_width, model)
    return model, model(**batch)


@pytest.mark.parametrize("case", [UNEVEN, UNEVEN.but(kind="own")], ids=["gpt", "own model"])
def test_a_models_own_loss_takes_rank_x_width(case):
    assert_same_as_one_rank(with_own_loss, case, ranks=3)


def with_a_new_head():
    """As a subclass's constructor would replace it."""
    model, batch = model_and_batch()
    model.output_layer = tensor_parallel.ColumnParallelLinear(
        UNEVEN.hidden, 101, config=model.config, init_method=model.config.init_method
    ).cuda()
    model.setup_embeddings_and_output_layer()
    model.compute_language_model_loss = MethodType(loss_by_rank_and_width, model)
    return model, model(**batch)


def test_a_head_that_replaces_the_models_gets_its_cut():
    assert_same_as_one_rank(with_a_new_head, ranks=3)


def entropy_under_a_cap(of_the_adaptor):
    model, batch = model_and_batch(SMALL)
    if of_the_adaptor:
        model.config.mindspeed_tp_extras = Extras(final_logit_softcapping=2.0)
        gpt_parts.add_to(model)
    else:
        model.output_layer.register_forward_hook(lambda _, x, y: (2 * (y[0] / 2).tanh(), y[1]))
    logits = logits_of(model, batch)
    start = dist.get_rank() * logits.size(-1)
    return model, log_probability_and_entropy(logits, batch["labels"], start)


@pytest.mark.parametrize("of_the_adaptor", [False, True])
def test_a_cap_on_the_output_layer_lifts_no_spare_column(of_the_adaptor):
    assert_same_as_one_rank(entropy_under_a_cap, of_the_adaptor, ranks=4)


def distil(case):
    model, batch = model_and_batch(case)
    student, generator = logits_of(model, batch), torch.Generator().manual_seed(1)
    teacher = scatter(torch.randn(2, 13, case.vocabulary, generator=generator).cuda())
    return model, summed((teacher.exp() * (teacher - student)).sum(-1))


@pytest.mark.parametrize(("case", "ranks"), [(UNEVEN, 2), (SMALL, 4)])
def test_whole_logits_are_cut_as_the_models(case, ranks):
    assert_same_as_one_rank(distil, case, ranks=ranks)


def scale_ffn_columns():
    model, batch = model_and_batch(UNEVEN.but(ffn=2001))  # cut as 992, 1009
    scale = scatter(torch.linspace(0, 2, 2001).cuda())
    model.decoder.layers[0].mlp.linear_fc2.register_forward_pre_hook(lambda _, x: x[0] * scale)
    return model, model(**batch)


def test_a_whole_ffn_vector_is_cut_as_the_mlp():
    assert_same_as_one_rank(scale_ffn_columns)


def use_padded_logits(use):
    model, batch = model_and_batch(SMALL)
    logits, labels = logits_of(model, batch), batch["labels"]
    trimmed = logits[..., : len(model.output_layer.weight)]
    options = {"weight": torch.linspace(1, 2, 41).cuda(), "label_smoothing": 0.2}
    if use == "weights and smoothing" and dist.get_world_size() == 1:
        return model, F.cross_entropy(logits.movedim(-1, 1), labels, reduction="none", **options)
    uses = {
        "weights and smoothing": lambda: cross_entropy(logits, labels, reduction="none", **options),
        "Megatron's smoothing": lambda: tensor_parallel.vocab_parallel_cross_entropy(
            logits.clone(), labels, 0.2
        ),
        "Megatron's smoothing, unpadded": lambda: tensor_parallel.vocab_parallel_cross_entropy(
            trimmed.clone(), labels, 0.2
        ),
        "Megatron's, unpadded": lambda: tensor_parallel.vocab_parallel_cross_entropy(
            trimmed.clone(), labels
        ),
        "a label in a spare column": lambda: tensor_parallel.vocab_parallel_cross_entropy(
            logits.clone(), labels + 3
        ),
        "Megatron's soft cap": lambda: tensor_parallel.vocab_parallel_cross_entropy(
            2 * (logits / 2).tanh(), labels
        ),
        "gather": lambda: gather(logits),
        "gather in the model": lambda: logits_of(model, batch, runtime_gather_output=True),
        "soft cap": lambda: model.compute_language_model_loss(
            labels, (2 * (logits / 2).tanh()).transpose(0, 1).contiguous()
        ),
    }
    return model, uses[use]()


@pytest.mark.parametrize(
    "use",
    [
        "weights and smoothing",
        "Megatron's smoothing",
        "gather",
        "gather in the model",
        "soft cap",
        "Megatron's soft cap",
        "Megatron's smoothing, unpadded",
        "Megatron's, unpadded",
        "a label in a spare column",
    ],
)
def test_spare_columns_are_left_out(use):
    assert_same_as_one_rank(use_padded_logits, use, ranks=4)


@pytest.mark.parametrize("kind", ["gpt", "bert", "t5", "own"])
def test_training_with_a_rank_that_holds_no_token(kind):
    assert_matches_one_rank(SMALL.but(kind=kind, model=TIED), Parallel(4, sequence=True))


@pytest.mark.parametrize("target", ["embedding.word_embeddings", "output_layer"])
def test_a_patched_layer_on_a_rank_that_holds_no_token(target):
    (case,) = run_on(1, aimed, SMALL.but(program=Program("class patch", target), steps=1))
    assert_matches_one_rank(case, Parallel(4, sequence=True))


@pytest.mark.parametrize("vocabulary", [2, 8])
def test_a_vocabulary_that_fits_one_rank(vocabulary):
    assert_same_as_one_rank(loss_of_gathered, Case(vocabulary=vocabulary), vocabulary, ranks=3)


class TestOnFourRanks(DistributedTest):
    world_size = 4

    @pytest.mark.parametrize(("precision", "coldest"), [({}, 1e-8), (BF16, 1e-8), (FP16, 0.07)])
    def test_spare_columns_at_a_low_temperature(self, precision, coldest):
        model, batch = model_and_batch(UNEVEN.but(config=precision))
        logits = logits_of(model.to(model.config.params_dtype), batch)
        rows = len(model.output_layer.weight)
        assert (logits.size(-1), rows) == (32, [32, 32, 32, 5][dist.get_rank()])
        assert (logits / coldest).isfinite().all()
        for temperature in (coldest, 1, 10):
            assert not (logits / temperature).softmax(-1)[..., rows:].any()

    def test_the_spare_columns_cost_no_copy_of_the_logits(self):
        model, _ = model_and_batch()
        rows = torch.ones(3, 2, 37).cuda()
        logits, _ = model.output_layer(rows)
        assert logits.size(-1) == 32
        assert "ColumnGemm" in logits.grad_fn.name()

    def test_a_vocabulary_that_divides_keeps_stocks_width(self):
        model, batch = model_and_batch(UNEVEN.but(vocabulary=100))
        assert logits_of(model, batch).size(-1) == 25


class TestOnTwoRanks(DistributedTest):
    def test_a_range_outlives_its_model(self):
        def ranges():
            return by_size(101, 1, 2), by_width(56, 1, 2), by_width(45, 1, 2)

        model, _ = model_and_batch()
        while_it_lives = ranges()
        del model
        gc.collect()
        assert ranges() == while_it_lives == ((56, 101), (56, 112), (56, 101))

    def test_widths_that_two_models_share_are_refused(self):
        model, batch = model_and_batch()
        other, _ = model_and_batch(UNEVEN.but(vocabulary=103))
        logits, labels = logits_of(model, batch), batch["labels"]
        for unclear in (
            lambda: gather(logits),
            lambda: cross_entropy(logits, labels),
            lambda: tensor_parallel.vocab_parallel_cross_entropy(logits, labels),
        ):
            with pytest.raises(UnsupportedError, match=r"Cannot tell .*\(56, 45\) and \(56, 47\)"):
                unclear()
        for each in (model, other):  # A model knows its own.
            whole = logits_of(each, batch, runtime_gather_output=True).movedim(-1, 1)
            assert_close(each(**batch), F.cross_entropy(whole, labels, reduction="none"))

    @both_cases
    @pytest.mark.parametrize("width", [20, 60])
    def test_gathered_logits_that_are_trimmed_too_far_are_refused(self, case, width):
        with pytest.raises(UnsupportedError, match=f"{width} logits are a shard, or gathered"):
            loss_of_gathered(case, width)

    def test_a_scattered_tensor_is_not_taken_for_logits(self):
        model, batch = model_and_batch()
        shard = scatter(torch.ones(2, 13, 112).cuda())  # as wide as the logits
        for unclear in (gather, lambda logits: cross_entropy(logits, batch["labels"])):
            with pytest.raises(UnsupportedError, match=r"\(56, 45\) and \(56, 56\)"):
                unclear(shard)
        assert model(**batch).isfinite().all()

    def test_features_that_a_hook_gathers_are_not_taken_for_logits(self):
        model, batch = model_and_batch(UNEVEN.but(heads=10, groups=2))
        qkv = model.decoder.layers[0].self_attention.linear_qkv  # 56 rows on each rank
        qkv.register_forward_hook(lambda _, x, y: gather(y[0]) is None or None)
        with pytest.raises(UnsupportedError, match=r"\(56, 45\) and \(56, 56\)"):
            model(**batch)

    def test_a_copy_keeps_its_logits_and_compiled_code_gets_their_range(self):
        model, batch = model_and_batch()
        groups = {id(group): group for group in dist.distributed_c10d._world.pg_map}
        assert torch.equal(logits_of(copy.deepcopy(model, groups), batch), logits_of(model, batch))

        @torch.compile(fullgraph=True, backend="eager")
        def tokens(logits):
            first, _ = VocabUtility.vocab_range_from_per_partition_vocab_size(logits.size(-1), 1, 2)
            return logits + first + VocabUtility.vocab_range_from_global_vocab_size(101, 1, 2)[1]

        assert [tokens(torch.zeros(width))[0] for width in (45, 30)] == [56 + 101, 30 + 101]

    @pytest.mark.parametrize("features", [101, 72], ids=["the vocabulary's", "the heads'"])
    def test_a_layer_of_ones_own_keeps_its_cut_beside_a_model(self, features):
        model, _ = model_and_batch()
        options = {"bias": False, "input_is_parallel": False, "skip_bias_add": False}
        model.config.sequence_parallel = False
        layer = tensor_parallel.RowParallelLinear(
            features, 3, config=model.config, init_method=torch.nn.init.ones_, **options
        )
        assert layer.weight.size(1) == (features + 1 - dist.get_rank()) // 2
        output, _ = layer.cuda()(torch.ones(2, 1, features).cuda())
        assert_close(output, torch.full((2, 1, 3), float(features)))
        with pytest.raises(UnsupportedError, match=f"which layer a tensor of {features} features"):
            scatter(torch.ones(features).cuda())
