"""Calls a model as a user's program does: no DDP, no schedule, no optimizer."""

from contextlib import nullcontext

import torch
import torch.distributed as dist
from megatron.core.transformer.moe.moe_utils import MoEAuxLossAutoScaler

from mindspeed_tp_patches import stock_megatron
from tests_extend.commons import assert_close, use_parallel
from tests_extend.harness import shards
from tests_extend.harness.batches import make_batch
from tests_extend.harness.cases import Case
from tests_extend.harness.models import make_config, make_model, perturb
from tests_extend.harness.ranks import run_on
from tests_extend.harness.rounding import OtherRounding, assert_each_close
from tests_extend.harness.training import forget_logged_losses

UNEVEN = Case(ffn=61)


def model_and_batch(case=UNEVEN, **options):
    """On all ranks of the job, with sequence parallelism where there are several."""
    ranks = use_parallel().size()
    MoEAuxLossAutoScaler.main_loss_backward_scale = None  # An earlier test's schedule has set it.
    forget_logged_losses()
    model = make_model(case, make_config(case, ranks, ranks > 1), stock=ranks == 1, **options)
    perturb([model], matrices=case.named_weights)
    return model, make_batch(case, 0, 0)


def logits_of(model, batch, **options):
    return model(**batch | {"labels": None} | options)


def _result_and_gradients(program, args):
    with stock_megatron() if dist.get_world_size() == 1 else nullcontext():
        model, result = program(*args)
        if result.requires_grad:
            (result * torch.arange(1, 1 + result.size(-1)).cuda()).sum().backward()
        for parameter in model.parameters():
            if parameter.grad is not None and getattr(parameter, "sequence_parallel", False):
                dist.all_reduce(parameter.grad)
        return result.detach().cpu().numpy(), shards.snapshot([model], lambda each: each.grad)


def _gradients_with_other_rounding(program, args, seed):
    with OtherRounding(seed):
        return _result_and_gradients(program, args)[1]


def assert_same_as_one_rank(program, *args, ranks=2):
    """`program` returns a model, and a tensor that is whole on every rank."""

    def rerun(seed):
        return shards.assemble(run_on(1, _gradients_with_other_rounding, program, args, seed))

    ((expected, gradients),) = run_on(1, _result_and_gradients, program, args)
    results, snapshots = zip(*run_on(ranks, _result_and_gradients, program, args), strict=True)
    for result in results:
        assert_close(torch.from_numpy(result), torch.from_numpy(expected))
    assert_each_close(shards.assemble(snapshots), shards.assemble([gradients]), rerun)
