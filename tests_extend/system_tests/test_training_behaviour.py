"""Modules driven by plain torch: float64, collective counts, tied weights, inference."""

import os
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core import tensor_parallel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.transformer.mlp import MLP, MLPSubmodules
from megatron.core.transformer.transformer_block import TransformerBlock

from mindspeed_tp.collectives import sequence_length
from mindspeed_tp.layers import cross_entropy
from mindspeed_tp.layers.state import decision_of
from mindspeed_tp_patches import stock_megatron
from tests_extend.commons import (
    assert_close,
    initialize_model_parallel,
    set_random_seed,
    use_parallel,
)
from tests_extend.harness import shards
from tests_extend.harness.batches import make_batch
from tests_extend.harness.cases import EVEN, FULL_RECOMPUTE, Case
from tests_extend.harness.counting import CollectiveCounter
from tests_extend.harness.models import make_config, make_model
from tests_extend.harness.ranks import run_on
from tests_extend.unit_tests.common import DistributedTest

pytestmark = pytest.mark.parity
both_cases = pytest.mark.parametrize("case", [Case(), EVEN], ids=["uneven", "even"])
either_mode = pytest.mark.parametrize("sequence", [False, True], ids=["tp", "sp"])
scatter = tensor_parallel.scatter_to_sequence_parallel_region
gather = tensor_parallel.gather_from_sequence_parallel_region


def make_mlp(config):
    linears = MLPSubmodules(
        linear_fc1=tensor_parallel.ColumnParallelLinear,
        linear_fc2=tensor_parallel.RowParallelLinear,
    )
    return MLP(config, linears, ffn_hidden_size=config.ffn_hidden_size).cuda()


def loss_of(kind, module, case, step, recompute):
    if kind == "gpt":
        batch = make_batch(case, step, 0)
        labels, logits = batch.pop("labels"), module(**batch)
        if dist.get_world_size() == 1:
            return F.cross_entropy(logits.movedim(-1, 1), labels)
        return cross_entropy(logits, labels)

    def mlp(x):
        output, bias = module(x)
        return output + bias

    x = torch.randn(case.lengths[0], 2, case.hidden, dtype=module.config.params_dtype).cuda()
    x = (scatter(x) if module.config.sequence_parallel else x).requires_grad_()
    if kind == "block":
        y = module(x, None)
    else:
        y = tensor_parallel.checkpoint(mlp, False, x) if recompute else mlp(x)
    return (gather(y, False) if module.config.sequence_parallel else y).sin().mean()


def descend(kind, case, dtype, sequence=False, recompute=False):
    group = use_parallel()
    os.environ["MINDSPEED_TP_FORCE"] = "1"
    with stock_megatron() if group.size() == 1 else nullcontext():
        options = FULL_RECOMPUTE if recompute else {}
        config = make_config(case, group.size(), sequence, params_dtype=dtype, **options)
        module = {
            "mlp": make_mlp,
            "block": lambda config: TransformerBlock(config, get_gpt_layer_local_spec()).cuda(),
            "gpt": lambda config: make_model(case, config),
        }[kind](config).to(dtype)
        optimizer = torch.optim.SGD(module.parameters(), lr=0.25, momentum=0.5)
        for step in range(3):
            optimizer.zero_grad()
            loss_of(kind, module, case, step, recompute).backward()
            for parameter in module.parameters():
                if getattr(parameter, "sequence_parallel", False):
                    dist.all_reduce(parameter.grad)
            optimizer.step()
        return shards.snapshot([module])


@both_cases
@pytest.mark.parametrize("kind", ["mlp", "block", "gpt"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-5), (torch.float64, 1e-12)])
@pytest.mark.long
def test_parameters_after_optimizer_steps(kind, case, dtype, tolerance):
    expected = shards.assemble(run_on(1, descend, kind, case, dtype))
    for sequence, recompute in ((False, False), (True, False), (False, True), (True, True)):
        ours = shards.assemble(run_on(2, descend, kind, case, dtype, sequence, recompute))
        for name in expected:
            assert_close(ours[name], expected[name], tolerance, name)


def logits_of(cases, inference):
    """Builds all models, then runs them in turn before any backward pass."""
    group = use_parallel()
    with stock_megatron() if group.size() == 1 else nullcontext():
        configs = [make_config(case, group.size(), group.size() > 1) for case in cases]
        models = list(map(make_model, cases, configs))
        with torch.inference_mode(inference):
            batches = [make_batch(case, 0, 0) | {"labels": None} for case in cases]
            outputs = [
                model(**batch, runtime_gather_output=True)
                for model, batch in zip(models, batches, strict=True)
            ]
        for output in outputs if not inference else ():
            output.sin().mean().backward()
        gradients = [
            shards.snapshot([model.embedding], lambda parameter: parameter.grad) for model in models
        ]
        return [output.detach().cpu() for output in outputs], gradients


@pytest.mark.parametrize("inference", [False, True])
def test_models_of_different_shapes_in_one_process(inference):
    tied = {"share_embeddings_and_output_weights": True}
    cases = [
        Case(config=FULL_RECOMPUTE, model=tied, mask="random"),
        EVEN.but(lengths=(7,), config=FULL_RECOMPUTE),
        Case(heads=5, groups=1, vocabulary=67, lengths=(10,)),
    ]
    ((logits, gradients),) = run_on(1, logits_of, cases, inference)
    results = run_on(2, logits_of, cases, inference)
    for index in range(len(cases)):
        for ours, _ in results:
            assert_close(ours[index], logits[index])
        whole = shards.assemble([ours[index] for _, ours in results])
        for name, gradient in shards.assemble([gradients[index]]).items():
            assert_close(whole[name], gradient)


class TestOtherWaysIn(DistributedTest):
    @both_cases
    def test_rows_that_the_caller_cut(self, case):
        initialize_model_parallel(2)  # groups that have never seen an uneven sequence
        set_random_seed(0)
        model = make_model(case, make_config(case, 2, sequence=True))
        rows = torch.randn(15, 2, case.hidden).cuda()
        by_hand = model(None, None, None, rows.split([6, 9])[dist.get_rank()])
        assert_close(by_hand, model(None, None, None, scatter(rows)))

    @both_cases
    def test_a_forward_method_of_ones_own(self, case):
        use_parallel()
        model = make_model(case, make_config(case, 2, sequence=True))
        ids = make_batch(case.but(lengths=(15,)), 0, 0)["input_ids"]
        rows, angles, *_ = model._preprocess(ids, None)
        logits, _ = model.output_layer(model.decoder(rows, None, rotary_pos_emb=angles))
        assert_close(logits.transpose(0, 1), model(ids, None, None))

    def test_a_hook_on_qkv_reaches_the_borrowed_kv(self):
        use_parallel()
        model, batch = make_model(Case(), make_config(Case(), 2)), make_batch(Case(), 0, 0)
        linear, results = model.decoder.layers[0].self_attention.linear_qkv, []
        for hooked in (True, False):
            hook = linear.register_forward_hook(lambda _, __, out: (2 * out[0], None))
            if not hooked:
                hook.remove()
                linear.weight.data *= 2
            model.zero_grad()
            model(**batch).sum().backward()
            results.append(model.embedding.word_embeddings.weight.grad)
            hook.remove()
        assert_close(*results)

    def test_experts_that_divide_ignore_the_dense_width(self):
        use_parallel()
        moe = {"num_moe_experts": 2, "moe_ffn_hidden_size": 32, "add_bias_linear": False}
        case = EVEN.but(ffn=51, config=moe)
        assert decision_of(make_model(case, make_config(case, 2))) is None


class TestCollectiveCounts(DistributedTest):
    def configure(self, case, sequence):
        # The strategy of NCCL and HCCL, where a gather is one call.
        os.environ.update(MINDSPEED_TP_FORCE="1", MINDSPEED_TP_COLLECTIVES="padded")
        use_parallel()
        return make_config(case, 2, sequence)

    @both_cases
    @either_mode
    def test_mlp_whose_input_needs_no_gradient(self, case, sequence):
        mlp = make_mlp(self.configure(case, sequence))
        x = torch.randn(case.lengths[0], 2, case.hidden).cuda()
        with sequence_length(len(x)), CollectiveCounter() as counter:
            mlp(scatter(x) if sequence else x)[0].sum().backward()
        assert counter.take() == (
            {"gather": 2, "reduce_scatter": 1} if sequence else {"all_reduce": 1}
        )

    @pytest.mark.parametrize(
        ("case", "exchanges"), [(Case(), 2), (EVEN, 0)], ids=["uneven", "even"]
    )
    @pytest.mark.parametrize(
        ("trained", "gathers", "scatters", "exchanging_layers"),
        [
            # Five column layers take a reduce-scatter, and a gather for their weight's gradient.
            # Four row layers and the embedding take a gather.
            ("", 10, 5, 2),
            ("output_layer", 0, 0, 0),
            ("layernorm", 4, 5, 2),
            ("embedding", 5, 5, 2),
            ("layers.1.", 4, 3, 1),
        ],
    )
    def test_transformer(self, case, exchanges, trained, gathers, scatters, exchanging_layers):
        model = make_model(case, self.configure(case, sequence=True))
        for name, parameter in model.named_parameters():
            parameter.requires_grad = trained in name
        with CollectiveCounter() as counter:
            loss = model(**make_batch(case, 0, 0)).mean()
            forward = counter.take()
            loss.backward()
        assert forward.pop("all_to_all", 0) == exchanges
        assert forward == {"gather": 5, "reduce_scatter": 5, "all_reduce": 2}
        backward = [
            counter.counts.pop(kind, 0) for kind in ("gather", "reduce_scatter", "all_to_all")
        ]
        assert backward == [gathers, scatters, min(exchanges, exchanging_layers)]
        assert counter.take() == {}

    @both_cases
    def test_tied_weights_are_one_parameter(self, case):
        model = make_model(
            case, self.configure(case, True), share_embeddings_and_output_weights=True
        )
        assert model.output_layer.weight is None
        assert model.shared_embedding_or_output_weight() is model.embedding.word_embeddings.weight
