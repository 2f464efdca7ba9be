"""Megatron's distributed optimizer on uneven shards."""

import pytest
import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.distributed import finalize_model_grads
from megatron.core.transformer.module import MegatronModule

from mindspeed_tp_patches.engine.versions import megatron_version
from tests_extend.commons import use_parallel
from tests_extend.harness import shards
from tests_extend.harness.batches import make_batch
from tests_extend.harness.cases import BF16, FP16, LLAMA, Case, Parallel
from tests_extend.harness.models import make_config, make_model
from tests_extend.harness.ranks import run_on
from tests_extend.harness.training import Trainer, assert_matches_one_rank, wrap_and_optimize

pytestmark = pytest.mark.parity
SHARDED = {"use_distributed_optimizer": True}
OVERLAPPED = SHARDED | {
    "overlap_grad_reduce": True,
    "overlap_param_gather": True,
    "bucket_size": 12000,
}
# Many layers, very unequal shards and a large embedding move the norms apart in the buffers.
LOPSIDED = Case(
    heads=2, groups=1, head_size=32, layers=6, ffn=5, vocabulary=701, lengths=(7, 5), steps=2
).but(config=LLAMA | {"qk_layernorm": True}, model={"share_embeddings_and_output_weights": True})


def owners_of_norms(parallel):
    """For each norm, the data-parallel rank whose slice of the buffer holds its first entry."""
    (chunk,) = Trainer(LOPSIDED, parallel).chunks
    owners = []
    for name, parameter in chunk.named_parameters():
        if "layernorm" in name:
            bucket = chunk.param_to_bucket_group[parameter].param_to_bucket[parameter].grad_data
            offset = parameter.main_grad.storage_offset() - bucket.storage_offset()
            owners.append(offset * parallel.dp // len(bucket))
    return owners


@pytest.mark.parametrize("sequence", [False, True], ids=["tp", "sp"])
@pytest.mark.parametrize("ddp", [SHARDED, OVERLAPPED], ids=["plain", "overlapped"])
def test_norms_with_different_owners_on_the_tp_ranks(ddp, sequence):
    parallel = Parallel(2, dp=2, sequence=sequence, ddp=ddp)
    first, second, *_ = run_on(4, owners_of_norms, parallel)
    assert first != second
    assert_matches_one_rank(LOPSIDED, parallel)


def test_in_a_pipeline_with_tied_embeddings():
    case = Case(
        lengths=(13, 6, 9, 4),
        named_weights=True,
        model={"share_embeddings_and_output_weights": True},
    )
    assert_matches_one_rank(case, Parallel(2, dp=2, pp=2, sequence=True, ddp=OVERLAPPED))


@pytest.mark.parametrize("ddp", [{}, SHARDED], ids=["replicated", "sharded"])
def test_replicas_stay_equal_over_four_data_parallel_ranks(ddp):
    case = LOPSIDED.but(
        layers=2, lengths=(7, 5, 3, 4), model={"position_embedding_type": "learned_absolute"}
    )
    assert_matches_one_rank(case, Parallel(2, dp=4, ddp=ddp))


class Variant(MegatronModule):
    def __init__(self, config, kind):
        super().__init__(config)
        gpt = make_model(Case(), config)
        self.inner = torch.nn.Sequential(torch.nn.ModuleList([gpt])) if kind == "nested" else gpt
        self.gpt = [gpt]
        if kind == "unused parameter":
            self.unused = torch.nn.Parameter(torch.ones(7).cuda())
        if kind == "layer run twice":
            gpt.decoder.layers.append(gpt.decoder.layers[0])

    def forward(self, **batch):
        return self.gpt[0](**batch)


def master_weight(optimizer, parameter):
    """In float32, and whole: a sharded optimizer leaves each data-parallel rank a slice of it."""
    (optimizer,) = getattr(optimizer, "chained_optimizers", [optimizer])
    if not optimizer.config.use_distributed_optimizer:
        return parameter.main_param
    whole = torch.zeros_like(parameter, dtype=torch.float32)
    if parameter in optimizer.model_param_gbuf_map:
        own = optimizer._get_model_param_range_map(parameter)["param"]
        master = optimizer._get_main_param_and_optimizer_states(parameter)["param"]
        whole.view(-1)[own.start : own.end] = master.detach()
    dist.all_reduce(whole, group=parallel_state.get_data_parallel_group())
    return whole


def three_steps(kind, precision, ddp, optimizer_options):
    """After each: the loss, the parameters, and how far the master weights have moved."""
    use_parallel(tp=2)
    config = make_config(Case(config=precision), 2, sequence=True)
    options = {"loss_scale": 128, "adam_eps": 1e-8} | optimizer_options
    (model,), optimizer = wrap_and_optimize(config, [Variant(config, kind)], ddp, options)
    history, initial = [], {each: each.detach().float() for each in model.parameters()}
    for step in range(3):
        model.zero_grad_buffer()
        optimizer.zero_grad()
        loss = model(**make_batch(Case(), step, parallel_state.get_data_parallel_rank())).mean()
        optimizer.scale_loss(loss).backward()
        finalize_model_grads([model])
        assert optimizer.step()[0]
        if ddp.get("overlap_param_gather"):
            model.start_param_sync(force_sync=True)
        masters = {each: master_weight(optimizer, each) for each in model.parameters()}
        for parameter, master in masters.items():
            assert torch.equal(parameter, master.to(parameter)), "The model lags the optimizer."
        changes = {each: master - initial[each] for each, master in masters.items()}
        history.append(
            (loss.item(), shards.snapshot([model]), shards.snapshot([model], changes.get))
        )
    dist.barrier()
    return history


def assert_like_plain_data_parallelism(kind, precision, ddp, optimizer=None):
    rtol, atol = (2e-3, 6e-3) if precision is FP16 else (4e-3, 8e-3)
    plain = run_on(4, three_steps, kind, precision, {}, {})
    sharded = run_on(4, three_steps, kind, precision, ddp, optimizer or {})
    for step in range(3):
        ours, theirs, our_changes, their_changes = (
            shards.assemble([rank[step][part] for rank in run])
            for part in (1, 2)
            for run in (sharded, plain)
        )
        torch.testing.assert_close(ours, theirs, rtol=rtol, atol=atol)
        assert sharded[0][step][0] == pytest.approx(plain[0][step][0], abs=4e-2)
        # Three steps move a weight by less than `atol`, so only this shows a step that is wrong.
        # From the second on, a weight may have been rounded to its neighbour in half precision.
        tolerance = 2e-2 if step else 2e-5
        for name in their_changes.keys() - {"unused"}:
            error = (our_changes[name] - their_changes[name]).norm() / their_changes[name].norm()
            assert error <= tolerance, f"step {step}, {name}: off by {error:.3g} of its change"


@pytest.mark.parametrize(
    ("kind", "precision", "ddp"),
    [
        *(("gpt", precision, ddp) for precision in (FP16, BF16) for ddp in (SHARDED, OVERLAPPED)),
        ("unused parameter", FP16, SHARDED),
        ("nested", BF16, OVERLAPPED),
        ("layer run twice", FP16, OVERLAPPED),
    ],
)
@pytest.mark.long
def test_half_precision_against_plain_data_parallelism(kind, precision, ddp):
    assert_like_plain_data_parallelism(kind, precision, ddp)


def test_optimizer_offload():
    offload = {"optimizer_cpu_offload": True, "use_torch_optimizer_for_cpu_offload": True}
    # 0.21 demands it for offloading, and 0.16 cannot have it without TE.
    offload["use_precision_aware_optimizer"] = megatron_version().release >= (0, 21)
    assert_like_plain_data_parallelism(
        "gpt", BF16, SHARDED, offload | {"optimizer_offload_fraction": 1.0}
    )


def test_half_precision_without_master_weights_is_refused():
    """By Megatron itself, for want of TE's optimizer."""
    from megatron.core.optimizer import OptimizerConfig

    with pytest.raises((AssertionError, RuntimeError), match=r"precision|TransformerEngine"):
        # Older versions check in the constructor.
        OptimizerConfig(bf16=True, main_params_dtype=torch.float16, **SHARDED).validate()
