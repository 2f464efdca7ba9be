"""Megatron's distributed checkpoints: stop at one layout, go on at another."""

import os
import re
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing, parallel_state

from mindspeed_tp.backends.libraries import has_te
from mindspeed_tp.checkpoint.torch_dist import read_metadata
from mindspeed_tp_patches import stock_megatron
from mindspeed_tp_patches.engine.versions import megatron_version
from tests_extend.commons import assert_close, use_parallel
from tests_extend.harness import hybrids, shards
from tests_extend.harness.cases import BF16, LLAMA, MLA, MOE, Case, Parallel
from tests_extend.harness.models import make_config, make_model, perturb
from tests_extend.harness.ranks import run_on
from tests_extend.harness.training import Trainer, oracle
from tests_extend.unit_tests.common import DistributedTest

pytestmark = pytest.mark.parity
TIED = {"share_embeddings_and_output_weights": True}
GATED = Case(
    lengths=(13, 13), steps=4, named_weights=True, config=LLAMA | {"add_bias_linear": True}
)
STOCK = Parallel(stock=True)
SHARDED = {"use_distributed_optimizer": True}
# Several buckets, each padded at its end.
BUCKETS = SHARDED | {"overlap_grad_reduce": True, "overlap_param_gather": True, "bucket_size": 3000}
RESHARDABLE = {"distrib_optim_sharding_type": "fully_reshardable"}
AS_TRAINING_SAVES = {"chained_optim_avoid_prefix": True}
PER_RANK = AS_TRAINING_SAVES | {"distrib_optim_sharding_type": "dp_reshardable"}
FIXTURE = Path(__file__).with_name("checkpoint_0.1.0")
FIXTURE_CASE = GATED.but(hidden=5, head_size=2, ffn=7, vocabulary=11, model=TIED)


def leg(case, parallel, steps, load=None, save=None, metadata=None, asynchronously=False):
    """Returns the losses and the final parameters."""
    os.environ.update(parallel.environment)
    # Without Apex or TE, stock cannot load a distributed optimizer at all.
    kept = ["upstream_fixes.optimizer_state"] if parallel.ddp and not has_te() else []
    with (
        stock_megatron(*kept) if parallel.stock else nullcontext(),
        hybrids.kernels() if hybrids.needs_kernels(case, parallel) else nullcontext(),
    ):
        # A model that is about to load starts from other weights.
        trainer = Trainer(case.but(named_weights=not load), parallel, seed=7)
        metadata = {"dp_cp_group": parallel_state.get_data_parallel_group(True)} | (metadata or {})
        if load:
            trainer.load(load, metadata)
        losses = []
        for step in steps:
            losses.append(trainer.backward(step))
            trainer.update()
        if save and (request := trainer.save(save, metadata, asynchronously)):
            from megatron.core.dist_checkpointing.strategies.async_utils import AsyncCallsQueue

            queue = AsyncCallsQueue()
            queue.schedule_async_request(request)
            trainer.backward(9), trainer.update()  # must not reach the files
            queue.maybe_finalize_async_calls(blocking=True)
        return losses, trainer.snapshot()


def assert_continues(case, parallel, folder, metadata=None):
    results, expected = (
        run_on(parallel.world_size, leg, case, parallel, (2, 3), folder, None, metadata),
        oracle(case),
    )
    assert results[0][0] == pytest.approx(expected.losses[2:], rel=2e-5)
    for name, tensor in shards.assemble([final for _, final in results]).items():
        assert_close(tensor, expected.final[name], name=name)


def stop_and_resume(case, first, second, folder, metadata=None, asynchronously=False):
    run_on(first.world_size, leg, case, first, (0, 1), None, folder, metadata, asynchronously)
    assert_continues(case, second, folder, metadata)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (Parallel(2, sequence=True), Parallel(5, sequence=True)),
        (Parallel(4), STOCK),
        (STOCK, Parallel(2)),
        (Parallel(2, dp=2, ddp=SHARDED), Parallel(4, ddp=SHARDED)),
        (Parallel(2, dp=2, sequence=True, ddp=BUCKETS), Parallel(4, sequence=True, ddp=BUCKETS)),
    ],
    ids=["2-5", "4-stock", "stock-2", "2-4 sharded optimizer", "2-4 padded buckets"],
)
@pytest.mark.brief
def test_resuming_continues_the_run(first, second, tmp_path):
    stop_and_resume(GATED, first, second, tmp_path)


def test_half_precision_resumes_with_its_master_weights(tmp_path):
    case, parallel = GATED.but(config=BF16), Parallel(2, sequence=True)
    unbroken = run_on(2, leg, case, parallel, range(4))
    run_on(2, leg, case, parallel, (0, 1), None, tmp_path)
    resumed = run_on(2, leg, case, parallel, (2, 3), tmp_path)
    assert resumed[0][0] == unbroken[0][0][2:]
    finals = (shards.assemble([final for _, final in run]) for run in (resumed, unbroken))
    torch.testing.assert_close(*finals, rtol=0, atol=0)


EXPERTS = MOE | {"moe_shared_expert_intermediate_size": 23, "moe_shared_expert_gate": True}
FAMILIES = {
    "experts": Case(
        config=EXPERTS
        | {"moe_router_score_function": "sigmoid", "moe_router_enable_expert_bias": True}
    ),
    "mla and mtp": Case(config=MLA | {"mtp_num_layers": 1}),
    "gates and sinks": Case(
        config={
            "attention_output_gate": True,
            "softmax_type": "learnable",
            "hetereogenous_dist_checkpoint": True,
        }
    ),
    "bert": Case(kind="bert", model=TIED),
    "t5": Case(kind="t5", groups=9, model=TIED),
}


def reshard_twice(case, first, second, stock, folder):
    case = case.but(lengths=(13, 13), steps=4, named_weights=True)
    metadata = RESHARDABLE | AS_TRAINING_SAVES
    stop_and_resume(case, first, second, folder / "first", metadata)
    run_on(second.world_size, leg, case, second, (), folder / "first", folder / "second", metadata)
    assert_continues(case, stock, folder / "second", metadata)


@pytest.mark.parametrize("family", FAMILIES)
def test_other_families_reshard_and_reach_stock(family, tmp_path):
    first = Parallel(2, pp=2 if family == "mla and mtp" else 1, sequence=True, ddp=SHARDED)
    second, stock = Parallel(3, sequence=True, ddp=SHARDED), Parallel(stock=True, ddp=SHARDED)
    reshard_twice(FAMILIES[family], first, second, stock, tmp_path)


def stored_keys(case, folder):
    save_weights(case, folder)
    return {
        key.removeprefix("decoder.layers.") for key in read_metadata(folder).state_dict_metadata
    }


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (MOE, ["pre_mlp_layernorm.weight", "self_attention.linear_qkv.layer_norm_weight"]),
        (
            MLA,
            [
                "input_layernorm.weight",
                "mlp.linear_fc1.layer_norm_weight",
                "self_attention.linear_kv_up_proj.layer_norm_weight",
                "self_attention.linear_q_up_proj.layer_norm_weight",
            ],
        ),
    ],
    ids=["experts", "mla"],
)
def test_norms_are_saved_under_tes_keys_and_load_under_either(config, expected, tmp_path):
    local, te = (Case(config=config, te_spec=asked) for asked in (False, True))
    keys = run_on(2, stored_keys, te, tmp_path)[0]
    assert (
        sorted(key for key in keys if re.search("(?<!final_)layer_?norm.weight", key)) == expected
    )
    for saved, loaded in ((te, local), (local, te)):
        (folder := tmp_path / str(saved.te_spec)).mkdir()
        before = shards.assemble(run_on(2, save_weights, saved, folder))
        after = shards.assemble(run_on(3, load_weights, loaded, folder))
        assert all(torch.equal(after[name], before[name]) for name in before)


def test_expert_parallelism_changes(tmp_path):
    first = Parallel(2, dp=2, sequence=True, ddp=SHARDED, ep=2)
    second = Parallel(3, sequence=True, ddp=SHARDED, expert_tp=1)
    stock = Parallel(dp=2, ep=2, stock=True, ddp=SHARDED)
    case = Case(config=EXPERTS | {"moe_token_dispatcher_type": "allgather"})
    reshard_twice(case, first, second, stock, tmp_path)


def test_context_parallelism_changes(tmp_path):
    first, second = Parallel(2, cp=2, sequence=True, ddp=SHARDED), Parallel(3, ddp=SHARDED)
    stop_and_resume(GATED.but(lengths=(12, 12)), first, second, tmp_path)


def test_stocks_sharded_optimizer_reads_ours(tmp_path):
    second = Parallel(dp=2, stock=True, ddp=SHARDED)
    stop_and_resume(GATED, Parallel(2, dp=2, ddp=BUCKETS), second, tmp_path, RESHARDABLE)


@pytest.mark.parametrize("backwards", [False, True])
@pytest.mark.long
def test_pipeline_and_data_parallelism_change_too(backwards, tmp_path):
    ends = [Parallel(2, pp=2, sequence=True, ddp=SHARDED), Parallel(4, dp=2, ddp=SHARDED)]
    case = Case(
        lengths=(13, 13), steps=4, named_weights=True, model=TIED, config={"qk_layernorm": True}
    )
    stop_and_resume(case, *ends[:: -1 if backwards else 1], tmp_path)


def test_asynchronous_save_with_a_key_for_each_half(tmp_path):
    # From 0.21 on, Megatron leaves saving in the background to nvidia-resiliency-ext.
    background = megatron_version().release < (0, 21)
    stop_and_resume(
        GATED, Parallel(2), STOCK, tmp_path, {"singleton_local_shards": True}, background
    )


def test_the_per_rank_optimizer_format_resumes_at_its_layout(tmp_path):
    parallel, metadata = (
        Parallel(2, dp=2, ddp=SHARDED),
        {"distrib_optim_sharding_type": "dp_reshardable"},
    )
    stop_and_resume(GATED, parallel, parallel, tmp_path, metadata)


def test_the_per_rank_optimizer_format_on_a_rank_with_no_row_of_the_vocabulary(tmp_path):
    """A tied embedding has a bucket of its own, which is then empty."""
    parallel, case = Parallel(2, pp=2, ddp=SHARDED), GATED.but(hidden=64, vocabulary=7, model=TIED)
    stop_and_resume(
        case, parallel, parallel, tmp_path, {"distrib_optim_sharding_type": "dp_reshardable"}
    )


def refused_load(case, parallel, folder, metadata, message):
    with pytest.raises(BaseException, match=message):
        leg(case, parallel, (), folder, None, metadata)


def test_the_first_releases_checkpoint_still_loads():
    """Saved after two steps at TP 2 x DP 2 on megatron-core 0.16.1. Never make it anew."""
    assert_continues(FIXTURE_CASE, Parallel(3, ddp=SHARDED), FIXTURE)


def save_weights(case, folder):
    group = use_parallel()
    model = make_model(case, make_config(case, group.size()))
    perturb([model])
    dist_checkpointing.save(model.sharded_state_dict(), str(folder))
    return shards.snapshot([model])


def load_weights(case, folder):
    group = use_parallel(seed=5)
    model = make_model(case, make_config(case, group.size()))
    model.load_state_dict(dist_checkpointing.load(model.sharded_state_dict(), str(folder)))
    return shards.snapshot([model])


@pytest.mark.parametrize(
    ("saved", "loaded"), [(512, 384), (512, 768), (301, 384), (151669, 151669)]
)
def test_a_vocabulary_padded_for_another_size(saved, loaded, tmp_path):
    case, rows = Case(hidden=3, layers=1), min(saved, loaded)
    before = shards.assemble(run_on(4, save_weights, case.but(vocabulary=saved), tmp_path))
    after = shards.assemble(
        run_on(2 if loaded != 768 else 3, load_weights, case.but(vocabulary=loaded), tmp_path)
    )
    for name in ("embedding.word_embeddings.weight", "output_layer.weight"):
        assert torch.equal(after[name][:rows], before[name][:rows])
        assert not after[name][rows:].any()


class TestMismatches(DistributedTest):
    @pytest.mark.parametrize(
        ("change", "message"),
        [
            ({"vocabulary": 1001}, r"\(101, 37\) in the checkpoint and \(1001, 37\)"),
            ({"vocabulary": 67}, "--padded-vocab-size 101"),
            ({"hidden": 41}, r"\(101, 37\) in the checkpoint and \(101, 41\)"),
            ({"ffn": 55}, "shape mismatch"),
        ],
    )
    def test_another_shape_is_an_error(self, change, message, tmp_path):
        save_weights(Case(), tmp_path)
        with pytest.raises(BaseException, match=message):
            load_weights(Case().but(**change), tmp_path)

    def test_an_import_is_checked_on_stock_layers_too(self, tmp_path):
        case = Case(heads=8, groups=8, ffn=16, vocabulary=64)
        for name in ("release", "huggingface"):
            (tmp_path / name).mkdir(exist_ok=True)
        save_weights(case, tmp_path / "release")
        (tmp_path / "latest_checkpointed_iteration.txt").write_text("release")
        with pytest.raises(ValueError, match="--padded-vocab-size 64"):
            load_weights(case.but(vocabulary=1000), tmp_path / "release")

    def test_truncated_and_missing_files(self, tmp_path):
        save_weights(Case(), tmp_path)
        file = max(tmp_path.glob("*.distcp"), key=os.path.getsize)
        for damage, message in (
            (lambda: os.truncate(file, 100), "truncated"),
            (file.unlink, "missing"),
        ):
            dist.barrier()
            if dist.get_rank() == 0:
                damage()
            dist.barrier()
            with pytest.raises(ValueError, match=f"{file.name} is {message}"):
                load_weights(Case(), tmp_path)
