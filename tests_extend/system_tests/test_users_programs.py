"""Wrappers, hooks, subclasses and patches, and torch's own tools, around uneven shards."""

import dataclasses
import io
import os
import signal
from contextlib import closing
from pathlib import Path
from pkgutil import resolve_name

import pytest
import torch
import torch.distributed as dist
from megatron.core import tensor_parallel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.models.gpt.gpt_model import GPTModel
from megatron.core.tensor_parallel import layers
from megatron.core.transformer.enums import AttnMaskType
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from mindspeed_tp import UnsupportedError
from mindspeed_tp.backends import current_backend
from mindspeed_tp.checkpoint import gpt_from_hf, load_hf
from mindspeed_tp.collectives import functions, sequence_length, shared_memory
from mindspeed_tp.extras import Extras
from mindspeed_tp.layout import Split
from mindspeed_tp.local_ranks.pool import RankFailure, RankPool
from mindspeed_tp_patches import stock_megatron
from mindspeed_tp_patches.policy.job import job
from tests_extend.commons import assert_close, use_parallel
from tests_extend.harness import hf_models
from tests_extend.harness.batches import make_batch
from tests_extend.harness.cases import BF16, EVEN, MLA, MOE, Case, Parallel
from tests_extend.harness.counting import CollectiveCounter
from tests_extend.harness.direct import UNEVEN, assert_same_as_one_rank, logits_of, model_and_batch
from tests_extend.harness.ranks import run_on
from tests_extend.harness.training import aimed, assert_matches_one_rank, oracle
from tests_extend.harness.user_programs import Program, scaling
from tests_extend.unit_tests.common import DistributedTest

pytestmark = pytest.mark.parity
on_the_cpu = pytest.mark.skipif(current_backend().device != "cpu", reason="shared memory")
both_cases = pytest.mark.parametrize(
    "case", [UNEVEN, EVEN.but(lengths=(13,))], ids=["our layers", "stock's layers"]
)
scatter = tensor_parallel.scatter_to_sequence_parallel_region
gather = tensor_parallel.gather_from_sequence_parallel_region
ATTENTION = "decoder.layers.*.self_attention"


@pytest.mark.parametrize(
    ("kind", "target"),
    [
        ("wrapper", "output_layer"),
        ("checkpoint_wrapper", "output_layer"),
        ("wrapper", "decoder"),
        ("checkpoint_wrapper", "decoder.layers.*"),
        ("wrapper", f"{ATTENTION}.linear_qkv"),
        ("global hook", f"{ATTENTION}.linear_qkv"),
        ("class patch", f"{ATTENTION}.linear_qkv"),
        ("class patch", f"{ATTENTION}.linear_proj"),
        ("class patch", "embedding.word_embeddings"),
        ("class patch", f"{ATTENTION}.core_attention"),
        ("global hook", f"{ATTENTION}.core_attention"),
        ("hook", f"{ATTENTION}.core_attention.scale_mask_softmax"),
        ("subclass", f"{ATTENTION}.core_attention.attention_dropout"),
    ],
)
@both_cases
def test_a_program_on_a_module(case, kind, target):
    case = case.but(steps=1)
    (with_program,) = run_on(1, aimed, case.but(program=Program(kind, target)))
    run = assert_matches_one_rank(with_program, Parallel(2, sequence=True))
    assert (run.losses == pytest.approx(oracle(case).losses)) == (kind == "checkpoint_wrapper")


class PassThrough(torch.nn.Module):
    """It has none of the attributes of the layer inside."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, *args, **kwargs):
        return self.inner(*args, **kwargs)

    def __getattr__(self, name):
        # Megatron 0.21 asks the output layer whether it gathers.
        return False if name == "gather_output" else super().__getattr__(name)


def hide_the_output_layer():
    model, batch = model_and_batch()
    model.output_layer = PassThrough(model.output_layer)
    return model, model(**batch)


def test_an_output_layer_that_hides_its_attributes():
    assert_same_as_one_rank(hide_the_output_layer)


def hook_qkv_on_one_rank():
    """Ablates the first head, on the rank that has it."""
    model, batch = model_and_batch()

    def ablate(layer, inputs, outputs):
        return outputs[0].index_fill(-1, torch.arange(8).cuda(), 0), None

    if dist.get_rank() == 0:
        model.decoder.layers[0].self_attention.linear_qkv.register_forward_hook(ablate)
    return model, model(**batch)


def test_a_hook_on_one_rank_only():
    assert_same_as_one_rank(hook_qkv_on_one_rank)


def patch_constructor(name):
    stock, calls = getattr(tensor_parallel, name), []
    construct = stock.__init__

    def halving(layer, *sizes, **options):
        construct(layer, *sizes, **options)
        layer.weight.data /= 2
        calls.append(layer)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stock, "__init__", halving)
        model, batch = model_and_batch()
    assert calls == [each for each in calls if calls.count(each) == 1] != []
    return model, model(**batch)


@pytest.mark.parametrize(
    "name", ["ColumnParallelLinear", "RowParallelLinear", "VocabParallelEmbedding"]
)
def test_a_patched_constructor_runs_once_and_last(name):
    assert_same_as_one_rank(patch_constructor, name)


def patch_function(case, name):
    """The functions under the layers, as quantisation-aware training and own losses replace."""
    model, batch = model_and_batch(case)
    plain = tensor_parallel.vocab_parallel_cross_entropy

    def smoothed(logits, target, *_, **__):
        return plain(logits, target, 0.3)

    with pytest.MonkeyPatch.context() as patch:
        if name == "product":
            product = "linear_with_grad_accumulation_and_async_allreduce"
            patch.setattr(layers, product, scaling(getattr(layers, product)))
        else:
            in_model = hasattr(model, "vocab_parallel_cross_entropy")
            patch.setattr(model if in_model else tensor_parallel, plain.__name__, smoothed)
        return model, model(**batch)


@both_cases
@pytest.mark.parametrize("name", ["product", "loss"])
def test_a_patch_of_a_function_under_the_layers(case, name):
    assert_same_as_one_rank(patch_function, case, name)


def show_a_prefix(mask):
    model, batch = model_and_batch(UNEVEN.but(mask=mask))

    def edit(softmax, inputs):
        scores, hidden, *others = inputs
        if hidden is not None:
            hidden = hidden & (torch.arange(13).cuda() >= 5)
        return scores, hidden, *others

    for layer in model.decoder.layers:
        layer.self_attention.core_attention.scale_mask_softmax.register_forward_pre_hook(edit)
    return model, model(**batch)


@pytest.mark.parametrize("mask", [None, "causal"])
def test_a_hook_on_the_softmax_gets_the_callers_mask(mask):
    assert_same_as_one_rank(show_a_prefix, mask)


def edit_the_softmax(name, value):
    model, batch = model_and_batch()
    setattr(model.decoder.layers[1].self_attention.core_attention.scale_mask_softmax, name, value)
    for layer in model.decoder.layers:  # The type that the call brings would add the causal mask.
        layer.self_attention.attn_mask_type = AttnMaskType.padding
    return model, model(**batch)


@pytest.mark.parametrize(
    "setting", [("attn_mask_type", AttnMaskType.no_mask), ("window_size", (2, 0)), ("scale", 3.0)]
)
def test_settings_on_stocks_softmax(setting):
    assert_same_as_one_rank(edit_the_softmax, *setting)


def first_rows_of_the_ranks(case, rows, through_a_layer):
    """On one rank, the rows that two ranks begin with."""
    model, batch = model_and_batch(case)
    second, seen = (case.lengths[0] + 1) // 2, []

    def look(decoder, inputs, hidden):
        if dist.get_world_size() == 1:
            hidden = torch.cat([hidden[:rows], hidden[second : second + rows]])
            seen.append(model.output_layer(hidden)[0] if through_a_layer else hidden)
        elif through_a_layer:
            with sequence_length(2 * rows):
                seen.append(model.output_layer(hidden[:rows], runtime_gather_output=True)[0])
        else:
            seen.append(gather(hidden[:rows], tensor_parallel_output_grad=False))

    model.decoder.register_forward_hook(look)
    return model, model(**batch).sum() + seen[0]


@both_cases
@pytest.mark.parametrize(
    ("length", "rows", "through_a_layer"),
    [(13, 1, False), (13, 6, False), (3, 1, False), (12, 1, False), (13, 1, True), (12, 1, True)],
)
def test_a_hook_that_gathers_other_rows(case, length, rows, through_a_layer):
    case = case.but(lengths=(length,))
    assert_same_as_one_rank(first_rows_of_the_ranks, case, rows, through_a_layer)


def compiled(part, case=UNEVEN):
    model, batch = model_and_batch(case)
    if dist.get_world_size() > 1:
        torch.compiler.reset()
        model.get_submodule(part).compile(backend="aot_eager")
    return model, model(**batch)


@pytest.mark.parametrize("part", ["decoder.layers.0.mlp", "decoder.layers.0", ""])
@pytest.mark.long
def test_torch_compile(part):
    assert_same_as_one_rank(compiled, part)


@pytest.mark.long
def test_torch_compile_of_stocks_layers_on_an_uneven_sequence():
    assert_same_as_one_rank(compiled, "", EVEN.but(layers=1, lengths=(13,)))


def gradient_with_a_graph():
    model, batch = model_and_batch()
    norm = model.decoder.layers[0].input_layernorm.weight
    (gradient,) = torch.autograd.grad(model(**batch).sum(), norm, create_graph=True)
    assert gradient.requires_grad
    total = gradient.detach().clone()
    dist.all_reduce(total)
    return model, total


def test_create_graph_gives_the_first_derivative():
    assert_same_as_one_rank(gradient_with_a_graph)


class TestPrograms(DistributedTest):
    @pytest.mark.parametrize("precision", [{}, BF16], ids=["float32", "bf16"])
    @pytest.mark.parametrize("keeper", ["subclass", "global hook", "view"])
    def test_logits_that_are_kept_stay_as_they_are(self, precision, keeper):
        model, batch = model_and_batch(UNEVEN.but(config=precision))
        model, kept = model.to(model.config.params_dtype), []

        class Keeping(GPTModel):
            def compute_language_model_loss(self, labels, logits):
                kept.append(logits if keeper == "subclass" else logits.detach()[1:])
                return super().compute_language_model_loss(labels, logits)

        def keep(module, inputs, outputs):
            if keeper == "global hook" and module is model.output_layer:
                kept.append(outputs[0])

        model.__class__ = GPTModel if keeper == "global hook" else Keeping
        with torch.nn.modules.module.register_module_forward_hook(keep):
            loss = model(**batch).sum()
        before = kept[0].detach().clone()
        loss.backward()
        assert torch.equal(kept[0], before)

    def test_logits_that_nobody_keeps_give_their_memory_to_their_gradient(self):
        model, batch = model_and_batch()
        addresses, compute_loss = [], model.compute_language_model_loss

        def noting(labels, logits):
            addresses.append(logits.data_ptr())
            logits.register_hook(lambda gradient: addresses.append(gradient.data_ptr()))
            return compute_loss(labels, logits)

        model.compute_language_model_loss = noting
        loss = model(**batch).sum()
        loss.backward(retain_graph=True)
        first = model.output_layer.weight.grad.clone()
        loss.backward()
        assert addresses[1] != addresses[0] == addresses[2]
        assert_close(model.output_layer.weight.grad, 2 * first)

    @pytest.mark.parametrize("case", [UNEVEN.but(config=MOE), Case(kind="t5", groups=9)])
    def test_nothing_rides_on_a_tensor(self, case):
        model, batch = model_and_batch(case)
        seen = []
        for module in model.modules():
            module.register_forward_hook(lambda _, *tensors: seen.append(tensors))
        model(**batch)
        for each in torch.utils._pytree.tree_leaves(seen):
            if type(each) is torch.Tensor:
                assert vars(each) == {}
                torch.save(each, file := io.BytesIO())
                assert torch.equal(torch.load(io.BytesIO(file.getvalue())), each)

    @pytest.mark.parametrize("through", ["mlp", "loss"])
    def test_a_second_derivative_is_refused(self, through):
        model, _ = model_and_batch()
        x = scatter(torch.randn(13, 2, 37).cuda()).requires_grad_()
        if through == "mlp":
            y = model.decoder.layers[0].mlp(x)[0]
        else:
            y = model.compute_language_model_loss(torch.zeros(2, 6).long().cuda(), x[:6])
        (gradient,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        with pytest.raises(UnsupportedError, match="Second derivatives"):
            torch.autograd.grad(gradient.square().sum() + x.sum(), x)

    @pytest.mark.parametrize(
        ("owner", "name", "runs"),
        [
            ("tensor_parallel.layers:VocabParallelEmbedding", "forward", True),
            ("tensor_parallel.layers:RowParallelLinear", "_forward_impl", True),
            ("models.gpt.gpt_model:LanguageModule", "compute_language_model_loss", True),
            ("tensor_parallel.layers:ColumnParallelLinear", "_forward_impl", True),
            ("transformer.attention:SelfAttention", "get_query_key_value_tensors", False),
        ],
    )
    def test_a_patch_from_before_the_adaptor_runs_or_is_refused(self, owner, name, runs):
        owner, plain = resolve_name(f"megatron.core.{owner}"), model_and_batch()
        with stock_megatron():
            method = getattr(owner, name)
            setattr(owner, name, scaling(method))
        try:
            if runs:
                early = plain[0](**plain[1])
            else:
                with pytest.raises(UnsupportedError, match="Import the adaptor first"):
                    plain[0](**plain[1])
        finally:
            with stock_megatron():
                setattr(owner, name, method)
        if runs:
            with pytest.MonkeyPatch.context() as patch:
                assert not torch.allclose(plain[0](**plain[1]), early)
                patch.setattr(owner, name, scaling(getattr(owner, name)))
                assert_close(plain[0](**plain[1]), early)

    def test_a_layer_on_other_rows_than_the_models(self):
        model, batch = model_and_batch()
        model.decoder.register_forward_hook(lambda _, __, rows: model.output_layer(rows[:1]))
        with pytest.raises(ValueError, match=r"split as \(7, 6\), .* has 1 rows.*sequence_length"):
            model(**batch)

    def test_a_wrapped_tied_copy_is_saved_at_its_true_rows(self):
        tied = {"share_embeddings_and_output_weights": True}
        model, _ = model_and_batch(pre_process=False, **tied)
        model.output_layer = checkpoint_wrapper(model.output_layer)
        described = model.sharded_state_dict()["output_layer.weight"]
        assert described.global_shape == (101, 37)

    @pytest.mark.parametrize("kind", ["bert", "t5"])
    @pytest.mark.parametrize("flag", ["alibi", "tanh_gelu", "embedding_norm", "scale_embedding"])
    def test_flags_that_only_gpt_has(self, kind, flag):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(job, "extras", Extras(**{flag: True}))
            with pytest.raises(UnsupportedError, match=f"GPTModel has --{flag.replace('_', '-')}"):
                model_and_batch(Case(kind=kind, groups=9))

    def test_alibi_reaches_multi_token_prediction(self):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(job, "extras", Extras(alibi=True))
            model, _ = model_and_batch(UNEVEN.but(config={"mtp_num_layers": 1}))
        cores = [each for name, each in model.named_modules() if name.endswith("core_attention")]
        assert [each._alibi_slopes is not None for each in cores] == [True] * 3

    @pytest.mark.parametrize("config", [{"mtp_num_layers": 1}, MLA, MOE], ids=["mtp", "mla", "moe"])
    def test_megatrons_own_gathers_exchange_no_sizes(self, config):
        os.environ["MINDSPEED_TP_COLLECTIVES"] = "padded"
        model, batch = model_and_batch(UNEVEN.but(config=config))
        with pytest.MonkeyPatch.context() as patch, CollectiveCounter() as counter:
            for module in (
                "mindspeed_tp.collectives.sequence",
                "mindspeed_tp_patches.shards.mappings",
            ):
                patch.delattr(f"{module}.exchange_sizes")
            model(**batch)
        assert counter.take()["gather"] > 5

    @on_the_cpu
    def test_ranks_with_different_lengths(self):
        model, _ = model_and_batch(UNEVEN.but(groups=9))
        batch = make_batch(UNEVEN.but(lengths=(11 + 2 * dist.get_rank(),)), 0, 0)
        with pytest.raises(ValueError, match=r"disagree .* \[11, 13\] rows"):
            model(**batch)


def logits_after_replacing_the_config(source):
    use_parallel()
    first = gpt_from_hf(source)
    config = dataclasses.replace(first.config, recompute_granularity="selective")
    options = {"position_embedding_type": "none", "share_embeddings_and_output_weights": True}
    model = GPTModel(config, get_gpt_layer_local_spec(), 101, 64, **options).cuda().eval()
    load_hf(model, source)
    batch = {"input_ids": hf_models.tokens().cuda(), "position_ids": None, "attention_mask": None}
    return logits_of(model, batch, runtime_gather_output=True).detach().cpu()


def test_a_replaced_config_is_still_blooms(tmp_path):
    source = hf_models.save_tiny("bloom", tmp_path / "source")
    for logits in run_on(2, logits_after_replacing_the_config, source):
        assert_close(logits, hf_models.logits_of(source))


def end_while_a_buffer_is_being_mapped():
    if dist.get_rank() == 0:
        shared_memory._on_all_ranks = lambda *_: os.kill(os.getpid(), signal.SIGTERM)
    functions.gather(torch.ones(2), Split((2, 2)), dist.group.WORLD)


@on_the_cpu
def test_a_terminated_rank_leaves_no_file():
    before = set(Path("/dev/shm").glob("mindspeed*"))
    with closing(RankPool(2)) as pool, pytest.raises(RankFailure, match="exit code -15"):
        pool.run(end_while_a_buffer_is_being_mapped)
    assert set(Path("/dev/shm").glob("mindspeed*")) == before
