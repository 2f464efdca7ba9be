"""Logits and losses, as users' own code reads and computes them."""

import copy
import gc
import logging
import os

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core import tensor_parallel
from megatron.core.tensor_parallel.utils import VocabUtility

from mindspeed_tp import UnsupportedError
from mindspeed_tp.layers import cross_entropy
from mindspeed_tp_patches.shards.vocabulary import warn_of_unequal_logits
from tests_extend.commons import assert_close, initialize_model_parallel, use_parallel
from tests_extend.harness.cases import BF16, EVEN, FP16, Case, Parallel
from tests_extend.harness.direct import UNEVEN, assert_same_as_one_rank, logits_of, model_and_batch
from tests_extend.harness.models import make_config, make_model
from tests_extend.harness.training import assert_matches_one_rank
from tests_extend.unit_tests.common import DistributedTest

pytestmark = pytest.mark.parity
EVEN_LOGITS = "MINDSPEED_TP_EVEN_LOGITS"
either_cut = pytest.mark.parametrize("even_logits", ["0", "1"], ids=["unequal", "equally wide"])
both_cases = pytest.mark.parametrize("case", [UNEVEN, EVEN], ids=["our layers", "stock's layers"])
# On two ranks its vocabulary is cut as 51, 50, and that of UNEVEN as 50, 51.
LARGER_FIRST = UNEVEN.but(ffn=60)
scatter = tensor_parallel.scatter_to_tensor_model_parallel_region
gather = tensor_parallel.gather_from_tensor_model_parallel_region


def summed(term):
    return tensor_parallel.reduce_from_tensor_model_parallel_region(term)


def loss_of_gathered(case, width, even_logits="0"):
    """With a learned temperature, whose gradient needs all the logits."""
    os.environ[EVEN_LOGITS] = even_logits
    model, batch = model_and_batch(case)
    model.temperature = torch.nn.Parameter(torch.tensor(1.5).cuda())
    logits = logits_of(model, batch, runtime_gather_output=True).transpose(0, 1)
    trimmed = (logits[..., :width] / model.temperature).contiguous()
    labels = batch["labels"] % width
    if width not in (48, 51):  # Else they could be shards that were drawn from one seed.
        labels[0, 0] = case.vocabulary - 1  # padding, which a script masks afterwards
    return model, model.compute_language_model_loss(labels, trimmed)


@pytest.mark.parametrize("width", [101, 97, 51, 50, 20])
@either_cut
def test_gathered_and_trimmed_logits(width, even_logits):
    assert_same_as_one_rank(loss_of_gathered, UNEVEN, width, even_logits)


@pytest.mark.parametrize("width", [96, 93, 48, 20])
def test_gathered_and_trimmed_logits_of_stocks_layers(width):
    if width == 48 and torch.zeros(()).cuda().is_cuda:
        pytest.skip("an assertion on the device refuses logits that are just a shard wide")
    assert_same_as_one_rank(loss_of_gathered, EVEN, width)


def loss_of_a_blank_head(case):
    model, batch = model_and_batch(case)
    model.output_layer.weight.data.zero_()
    return model, model(**batch | {"labels": batch["labels"] % 7})


@pytest.mark.parametrize("case", [UNEVEN.but(vocabulary=102), EVEN], ids=["ours", "stock's"])
def test_shards_that_are_all_zero_are_still_shards(case):
    assert_same_as_one_rank(loss_of_a_blank_head, case)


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


def log_probabilities(case, even_logits, find_start):
    """As code for reinforcement learning takes them, with the entropy, at a temperature."""
    os.environ[EVEN_LOGITS] = even_logits
    model, batch = model_and_batch(case)
    logits, rank, ranks = logits_of(model, batch) / 0.7, dist.get_rank(), dist.get_world_size()
    width = logits.size(-1)
    start = {
        "by width": VocabUtility.vocab_range_from_per_partition_vocab_size(width, rank, ranks)[0],
        "by size": VocabUtility.vocab_range_from_global_vocab_size(101, rank, ranks)[0],
        "rank x width": rank * width,
    }[find_start]
    is_label = batch["labels"][..., None] == start + torch.arange(width).cuda()
    total = summed(logits.exp().sum(-1))
    entropy = total.log() - summed((logits.exp() * logits).sum(-1)) / total
    return model, summed((logits * is_label).sum(-1)) - total.log() + entropy


@pytest.mark.parametrize(("case", "ranks"), [(UNEVEN, 2), (LARGER_FIRST, 2), (UNEVEN, 4)])
@pytest.mark.parametrize(
    ("even_logits", "find_start"),
    [
        ("0", "by width"),
        ("0", "by size"),
        ("1", "by width"),
        ("1", "by size"),
        ("1", "rank x width"),
    ],
)
def test_a_shards_first_token(case, ranks, even_logits, find_start):
    assert_same_as_one_rank(log_probabilities, case, even_logits, find_start, ranks=ranks)


def distil(case, even_logits):
    os.environ[EVEN_LOGITS] = even_logits
    model, batch = model_and_batch(case)
    student = logits_of(model, batch)
    teacher = scatter(torch.randn(2, 13, 101, generator=torch.Generator().manual_seed(1)).cuda())
    return model, summed((teacher.exp() * (teacher - student)).sum(-1))


@either_cut
@pytest.mark.parametrize("case", [UNEVEN, LARGER_FIRST])
def test_whole_logits_are_cut_as_the_models(case, even_logits):
    assert_same_as_one_rank(distil, case, even_logits)


def scale_ffn_columns():
    model, batch = model_and_batch(UNEVEN.but(ffn=2001))  # cut as 992, 1009
    scale = scatter(torch.linspace(0, 2, 2001).cuda())
    model.decoder.layers[0].mlp.linear_fc2.register_forward_pre_hook(lambda _, x: x[0] * scale)
    return model, model(**batch)


def test_a_whole_ffn_vector_is_cut_as_the_mlp():
    assert_same_as_one_rank(scale_ffn_columns)


def use_padded_logits(use):
    os.environ[EVEN_LOGITS] = "1"
    model, batch = model_and_batch()
    logits, labels = logits_of(model, batch), batch["labels"]
    options = {"weight": torch.linspace(1, 2, 101).cuda(), "label_smoothing": 0.2}
    if use == "weights and smoothing" and dist.get_world_size() == 1:
        return model, F.cross_entropy(logits.movedim(-1, 1), labels, reduction="none", **options)
    uses = {
        "weights and smoothing": lambda: cross_entropy(logits, labels, reduction="none", **options),
        "Megatron's smoothing": lambda: tensor_parallel.vocab_parallel_cross_entropy(
            logits.clone(), labels, 0.2
        ),
        "Megatron's smoothing, unpadded": lambda: tensor_parallel.vocab_parallel_cross_entropy(
            logits[..., : len(model.output_layer.weight)].clone(), labels, 0.2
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
    ],
)
def test_spare_columns_are_left_out(use):
    assert_same_as_one_rank(use_padded_logits, use, ranks=4)


@pytest.mark.parametrize("kind", ["gpt", "bert", "t5"])
def test_training_with_equally_wide_logits(kind):
    case = Case(kind=kind, groups=9, model={"share_embeddings_and_output_weights": True})
    assert_matches_one_rank(case, Parallel(4, sequence=True, environment={EVEN_LOGITS: "1"}))


class TestOnFourRanks(DistributedTest):
    world_size = 4

    @pytest.mark.parametrize(("precision", "coldest"), [({}, 1e-8), (BF16, 1e-8), (FP16, 0.07)])
    def test_spare_columns_at_a_low_temperature(self, precision, coldest):
        os.environ[EVEN_LOGITS] = "1"
        model, batch = model_and_batch(UNEVEN.but(config=precision))
        logits = logits_of(model.to(model.config.params_dtype), batch)
        rows = len(model.output_layer.weight)
        assert (logits.size(-1), rows) == (26, [26, 26, 26, 23][dist.get_rank()])
        assert (logits / coldest).isfinite().all()
        for temperature in (coldest, 1, 10):
            assert not (logits / temperature).softmax(-1)[..., rows:].any()

    def test_a_cut_that_would_empty_a_rank(self):
        os.environ[EVEN_LOGITS] = "1"
        with pytest.raises(UnsupportedError, match=r"3 tokens .* of 9, .* none for the last of 4"):
            model_and_batch(UNEVEN.but(vocabulary=9))

    def test_ranks_that_disagree_on_the_variable(self):
        use_parallel()
        os.environ[EVEN_LOGITS] = str(int(dist.get_rank() == 2))
        model, batch = make_model(UNEVEN, make_config(UNEVEN, 4)), {"labels": None}
        with pytest.raises(UnsupportedError, match=f"{EVEN_LOGITS} is False on rank 0 and True"):
            model(torch.zeros(1, 3, dtype=torch.long).cuda(), None, None, **batch)
        with pytest.raises(UnsupportedError, match=f"{EVEN_LOGITS} is False on rank 0 and True"):
            initialize_model_parallel(4)


class TestOnTwoRanks(DistributedTest):
    @either_cut
    def test_unequal_logits_bring_one_warning(self, even_logits):
        os.environ[EVEN_LOGITS] = even_logits
        lines, handler = [], logging.Handler()
        handler.emit = lambda record: lines.append(record.getMessage())
        warn_of_unequal_logits.cache_clear()
        model, batch = model_and_batch()
        logging.getLogger("mindspeed_tp").addHandler(handler)
        model(**batch), logits_of(model, batch, runtime_gather_output=True)
        assert lines == []
        logits_of(model, batch), logits_of(model, batch)
        logging.getLogger("mindspeed_tp").removeHandler(handler)
        assert len(lines) == ((dist.get_rank(), even_logits) == (0, "0"))
        assert all(f"{EVEN_LOGITS}=1" in line for line in lines)

    def test_ranges_that_cannot_be_told_raise(self):
        gc.collect()
        by_width = VocabUtility.vocab_range_from_per_partition_vocab_size
        models = [model_and_batch(LARGER_FIRST)]
        assert [by_width(51, 0, 2), by_width(50, 1, 2)] == [(0, 51), (51, 101)]
        with pytest.raises(UnsupportedError, match="has none with that vocabulary"):
            VocabUtility.vocab_range_from_global_vocab_size(103, 0, 2)

        models.append(model_and_batch(EVEN.but(vocabulary=100)))
        assert models[1][0].embedding.word_embeddings.vocab_start_index == 50 * dist.get_rank()
        with pytest.raises(
            UnsupportedError, match=r"\(51, 50\).*\(50, 50\)|\(50, 50\).*\(51, 50\)"
        ):
            by_width(50, 1, 2)

        models[1] = model_and_batch()
        for unclear in (
            lambda: VocabUtility.vocab_range_from_global_vocab_size(101, 0, 2),
            lambda: scatter(torch.zeros(101).cuda()),
        ):
            with pytest.raises(UnsupportedError, match=r"Cannot tell .*\(50, 51\)"):
                unclear()

        del models[0]
        assert len(scatter(torch.zeros(101).cuda())) == 50 + dist.get_rank()
        with pytest.raises(UnsupportedError, match="rank 1 has no shard of 50 tokens"):
            by_width(50, 1, 2)

    def test_a_copy_keeps_its_range_and_compiled_code_gets_it(self):
        model, _ = model_and_batch()
        groups = {id(group): group for group in dist.distributed_c10d._world.pg_map}
        model = copy.deepcopy(model, groups)
        gc.collect()

        @torch.compile(fullgraph=True, backend="eager")
        def tokens(logits):
            first, _ = VocabUtility.vocab_range_from_per_partition_vocab_size(logits.size(-1), 1, 2)
            return logits + first + VocabUtility.vocab_range_from_global_vocab_size(101, 1, 2)[1]

        assert [tokens(torch.zeros(width))[0] for width in (51, 30)] == [50 + 101, 30 + 101]

    def test_a_layer_of_ones_own_keeps_its_cut_beside_a_model(self):
        model, _ = model_and_batch()
        options = {"bias": False, "input_is_parallel": True, "skip_bias_add": False}
        layer = tensor_parallel.RowParallelLinear(
            101, 3, config=model.config, init_method=torch.nn.init.ones_, **options
        )
        output, _ = layer.cuda()(scatter(torch.ones(2, 1, 101).cuda()))
        assert_close(output, torch.full((1, 1, 3), 101.0))

        os.environ[EVEN_LOGITS] = "1"
        model, _ = model_and_batch()
        with pytest.raises(UnsupportedError, match="Cannot tell which layer 101 features"):
            scatter(torch.ones(101).cuda())
