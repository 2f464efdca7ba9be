"""Trains a model with Megatron's own DDP, optimizer and schedule, and compares two such runs."""

import inspect
import os
import re
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing, parallel_state
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer.module import Float16Module
from megatron.core.transformer.moe import moe_utils
from megatron.core.transformer.multi_token_prediction import MTPLossLoggingHelper
from megatron.core.utils import unwrap_model

from mindspeed_tp.backends.libraries import has_te
from mindspeed_tp.layers.sharded import ShardedLayer
from mindspeed_tp_patches import stock_megatron
from mindspeed_tp_patches.engine import versions
from tests_extend.commons import use_parallel
from tests_extend.harness import hybrids, shards, te_attention
from tests_extend.harness.batches import forward_step, make_batch, with_own_loss
from tests_extend.harness.cases import Parallel
from tests_extend.harness.models import make_config, make_model, perturb
from tests_extend.harness.ranks import run_on
from tests_extend.harness.rounding import OtherRounding, assert_each_close
from tests_extend.harness.routing import routing_apart


@dataclass
class Run:
    losses: list
    gradient_norms: list
    initial: dict
    gradients: dict
    final: dict
    unaligned: bool
    #: The names of its modules' classes.
    classes: frozenset = frozenset()
    #: If asked for, the first step's auxiliary losses as Megatron logs them.
    logged: dict | None = None


def wrap_and_optimize(config, models, ddp_options, optimizer_options):
    if config.fp16 or config.bf16:
        models = [Float16Module(config, model) for model in models]
    ddp = DistributedDataParallelConfig(**{"grad_reduce_in_fp32": config.bf16} | ddp_options)
    chunks = [DistributedDataParallel(config, ddp, model) for model in models]
    settings = {
        "lr": 1e-3,
        "adam_eps": 1e-4,  # else Adam blows up the rounding noise of gradients that are zero
        "clip_grad": 1.0,
        "fp16": config.fp16,
        "bf16": config.bf16,
        "params_dtype": config.params_dtype,
        "use_distributed_optimizer": ddp.use_distributed_optimizer,
    }
    build, name = get_megatron_optimizer, optimizer_options.get("optimizer", "")
    if "muon" in name and versions.MUON_HAS_OWN_BUILDER.hold():
        from megatron.core.optimizer.muon import get_megatron_muon_optimizer

        build = partial(
            get_megatron_muon_optimizer, layer_wise_distributed_optimizer="dist" in name
        )
    optimizer = build(OptimizerConfig(**settings | optimizer_options), chunks)
    config.grad_scale_func = optimizer.scale_loss
    if ddp.overlap_grad_reduce:
        config.no_sync_func = (
            [chunk.no_sync for chunk in chunks] if chunks[1:] else chunks[0].no_sync
        )
    return chunks, optimizer


def _stage_models(case, config, parallel):
    stage, count = parallel_state.get_pipeline_model_parallel_rank(), parallel.chunks or 1
    return [
        make_model(
            case,
            config,
            stock=parallel.stock,
            pre_process=(stage, chunk) == (0, 0),
            post_process=(stage, chunk) == (parallel.pp - 1, count - 1),
            vp_stage=chunk if parallel.chunks else None,
        )
        for chunk in range(count)
    ]


def forget_logged_losses():
    """Megatron keeps them in globals, sized for the first model."""
    if find_spec("megatron.core.transformer.moe.moe_logging"):
        from megatron.core.transformer.moe.moe_logging import destroy_moe_metrics_tracker

        destroy_moe_metrics_tracker()
    else:
        moe_utils.get_moe_layer_wise_logging_tracker().clear()
    MTPLossLoggingHelper.tracker.clear()


def _router_losses(config):
    kinds = config.moe_router_load_balancing_type
    kinds = [kinds] if isinstance(kinds, str) else kinds
    return ["z_loss", *(kind.replace("aux", "load_balancing") for kind in kinds if "aux" in kind)]


class Trainer:
    def __init__(self, case, parallel, seed=1234):
        self.case, self.parallel = case, parallel
        forget_logged_losses()
        sizes = {
            "virtual_pipeline_model_parallel_size": parallel.chunks,
            "context_parallel_size": parallel.cp,
            "expert_model_parallel_size": parallel.ep,
            "expert_tensor_parallel_size": parallel.expert_tp,
        }
        use_parallel(parallel.tp, parallel.pp, seed, **sizes)
        config = make_config(
            case.but(config=parallel.config),
            parallel.tp,
            parallel.sequence,
            pipeline_model_parallel_size=parallel.pp,
            pipeline_dtype=case.config.get("params_dtype", torch.float32),
            deallocate_pipeline_outputs=True,
            variable_seq_lengths=parallel.pp > 1 and len(set(case.lengths)) > 1,
            # The default rejects variable lengths.
            moe_token_dispatcher_type=(case.config | parallel.config).get(
                "moe_token_dispatcher_type", "alltoall"
            ),
            overlap_p2p_comm=bool(parallel.chunks),
            batch_p2p_comm=not parallel.chunks,
            finalize_model_grads_func=finalize_model_grads,
            **sizes,
        )
        models = _stage_models(case, config, parallel)
        # TE draws these from the device's stream, or not at all.
        by_te = {"num_moe_experts", "multi_latent_attention", "softmax_type"} & case.config.keys()
        perturb(models, matrices=case.named_weights or bool(by_te and case.te_spec and has_te()))
        for name, parameter, _, _ in shards.named_shards(models):
            parameter.requires_grad = case.frozen is None or case.frozen in name
        for model in models if case.own_loss == "subclass" else ():
            with_own_loss(model)
        for model in models if case.program else ():
            case.program.apply_to(model)
        self.chunks, self.optimizer = wrap_and_optimize(
            config, models, parallel.ddp, case.optimizer
        )

    def run_schedule(self, batch_of, forward_only=False):
        case, dp = self.case, self.parallel.dp
        indices = range(parallel_state.get_data_parallel_rank(), len(case.lengths), dp)
        return get_forward_backward_func()(
            forward_step_func=partial(forward_step, case),
            data_iterator=[map(batch_of, indices) for _ in self.chunks],
            model=self.chunks,
            num_microbatches=len(indices),
            seq_length=case.lengths[0],
            micro_batch_size=case.batch,
            forward_only=forward_only,
        )

    def backward(self, step):
        """Leaves the step's gradients in place, and returns its loss."""
        case = self.case
        if self.parallel.stock and case.te_spec and te_attention.ignores_mask(case):
            case = case.but(mask=None)
        self.optimizer.zero_grad()
        for chunk in self.chunks:
            chunk.zero_grad_buffer()
        reports = self.run_schedule(partial(make_batch, case, step))
        loss = sum((report["loss"] for report in reports), torch.zeros(()).cuda()) / len(
            case.lengths
        )
        dist.all_reduce(loss, group=parallel_state.get_pipeline_model_parallel_group())
        dist.all_reduce(
            loss, group=parallel_state.get_data_parallel_group(with_context_parallel=True)
        )
        return loss.item()

    def logged(self):
        """The routers' losses and those of multi-token prediction, as Megatron would log them."""
        config, values = self.chunks[0].config, {}
        options = {"iteration": 1, "writer": None, "total_loss_dict": values}
        options["loss_scale"] = self.parallel.dp / len(self.case.lengths)
        if config.num_moe_experts:
            layers = {name: getattr(config, name) for name in ("num_layers", "mtp_num_layers")}
            names = {"force_initialize": True, "track_names": _router_losses(config)}
            moe_utils.track_moe_metrics(**options, **layers, **names)
        if config.mtp_num_layers:
            MTPLossLoggingHelper.track_mtp_metrics(**options)
        return {name: float(value) for name, value in values.items()}

    def update(self):
        succeeded, gradient_norm, _ = self.optimizer.step()
        assert succeeded
        if self.case.config.get("qk_clip"):  # It looks inside the wrapper for half precision.
            from megatron.core.optimizer.qk_clip import clip_qk

            models = (SimpleNamespace(module=unwrap_model(each)) for each in self.chunks)
            clip_qk([SimpleNamespace(module=each) for each in models])
        return float(gradient_norm)

    def _checkpoint(self, metadata, is_loading):
        state = {
            f"model{n}": c.module.sharded_state_dict(metadata=metadata)
            for n, c in enumerate(self.chunks)
        }
        optimizer = self.optimizer.sharded_state_dict(
            state, is_loading=is_loading, metadata=metadata
        )
        return state | {"optimizer": optimizer}

    def save(self, folder, metadata, asynchronously=False):
        self.snapshot()
        folder.mkdir(exist_ok=True)
        options = {"async_sharded_save": asynchronously}
        if "async_strategy" in inspect.signature(dist_checkpointing.save).parameters:
            options["async_strategy"] = "mcore"
        return dist_checkpointing.save(self._checkpoint(metadata, False), str(folder), **options)

    def load(self, folder, metadata):
        state = dist_checkpointing.load(self._checkpoint(metadata, True), str(folder))
        for number, chunk in enumerate(self.chunks):
            chunk.load_state_dict(state[f"model{number}"])
        self.optimizer.load_state_dict(state["optimizer"])

    def snapshot(self):
        for chunk in self.chunks:
            if chunk.ddp_config.overlap_param_gather:
                chunk.start_param_sync(force_sync=True)
        return shards.snapshot(self.chunks)


@contextmanager
def _userbuffers(case, parallel):
    from transformer_engine.pytorch.module import base

    shape = [case.lengths[0] * case.batch // parallel.cp, case.hidden]
    dtype = case.config.get("params_dtype", torch.float32)
    base.initialize_ub(shape, parallel.tp, dtype=dtype, bootstrap_backend="gloo")
    try:
        yield
    finally:
        base.destroy_ub()


@contextmanager
def _offloading():
    """Lets Megatron offload tensors on any device, and checks that it has."""
    name = "megatron.core.pipeline_parallel.fine_grained_activation_offload"
    module = inspect.getmodule(import_module(name).FineGrainedActivationOffloadingInterface)
    module.PipelineOffloadManager.reset_instance()  # It knows the last job's layers.
    handler, is_plain = module.ChunkOffloadHandler, staticmethod(lambda t: type(t) is torch.Tensor)
    with (
        mock.patch.object(handler, "_can_manage_tensor_for_offload", is_plain, create=True),
        mock.patch.object(handler, "offload", autospec=True, side_effect=handler.offload) as copy,
    ):
        yield
    assert copy.called


@contextmanager
def set_up(case, parallel):
    """What holds for the whole process while it runs the case."""
    os.environ.update(parallel.environment)
    # Without Apex, stock has no norm for sequence parallelism or CLIP, so those patches stay.
    kept = ["stand_ins.norm"] if parallel.sequence or case.kind in ("clip", "llava") else []
    with (
        stock_megatron(*kept) if parallel.stock else nullcontext(),
        routing_apart(case) if parallel.stock and case.routed_on else nullcontext(),
        _userbuffers(case, parallel) if parallel.config.get("tp_comm_overlap") else nullcontext(),
        _offloading() if "offload_modules" in parallel.config else nullcontext(),
        hybrids.kernels() if hybrids.needs_kernels(case, parallel) else nullcontext(),
        case.program.in_this_process() if case.program else nullcontext(),
    ):
        yield


def aimed(case):
    """On one rank: the case, with its program's target found in stock's model."""
    if case.program is None:
        return case
    with set_up(case.but(program=None), Parallel(stock=True)):
        use_parallel(1)
        model = make_model(case, make_config(case), stock=True)
    return case.but(program=case.program.aimed_at(model, partial(_means_the_same, case)))


def _means_the_same(case, name, for_whole_class):
    """Whether code on this module of the oracle finds the same module in the model under test."""
    if "conv1d" in name:  # The kernels take its weights, and do not call it.
        return False
    if name.endswith("mixer.norm"):  # Its class is a stand-in.
        return not for_whole_class
    if not case.te_spec:
        return True
    if "core_attention" in name:
        return name.endswith("core_attention") and not for_whole_class
    if has_te():  # TE's attention has a dropout module, and the reference in its place has none.
        return not (for_whole_class and "dropout" in name) or te_attention.te_is_the_oracle(case)
    # The oracle then has the local spec, whose norms and experts are modules of their own.
    if for_whole_class:
        return not re.search("norm|linear|output_layer|_proj|mlp|cross_att", name)
    return not re.search(r"(input|pre_mlp|q|kv)_layernorm|local_experts", name)


def _gradients(chunks):
    """By parameter. The distributed optimizer leaves each rank only a slice of each bucket."""
    found = {}
    for chunk in chunks:
        for buckets in (*chunk.bucket_groups, *chunk.expert_parallel_bucket_groups):
            for bucket in buckets.buckets:
                whole = bucket.grad_data
                if chunk.ddp_config.use_distributed_optimizer:
                    group, whole = buckets.intra_distributed_optimizer_instance_group, whole.clone()
                    own = bucket.grad_data.chunk(group.size())[group.rank()]
                    dist.all_gather(list(whole.chunk(group.size())), own, group=group)
                for each in bucket.params:
                    start = each.main_grad.storage_offset() - bucket.grad_data.storage_offset()
                    found[each] = whole[start : start + each.numel()].view_as(each)
    return found


def train_on_rank(case, parallel, log=False, save=None):
    """`save` is called with the trainer after its first step."""
    with set_up(case, parallel):
        trainer = Trainer(case, parallel)
        unaligned = any(isinstance(part, ShardedLayer) for part in trainer.chunks[0].modules())
        run = Run([], [], shards.snapshot(trainer.chunks), [], None, unaligned)
        run.classes = frozenset(type(part).__name__ for part in trainer.chunks[0].modules())
        for step in range(case.steps):
            run.losses.append(trainer.backward(step))
            if step == 0:
                run.gradients = shards.snapshot(trainer.chunks, _gradients(trainer.chunks).get)
                run.logged = trainer.logged() if log else None
            run.gradient_norms.append(trainer.update())
            if step == 0 and save:
                save(trainer)
        run.final = trainer.snapshot()
        return run


def train(case, parallel, log=False):
    return gathered(run_on(parallel.world_size, train_on_rank, case, parallel, log))


def gathered(runs):
    for run in runs:
        assert (run.losses, run.gradient_norms) == (runs[0].losses, runs[0].gradient_norms)
    whole = {
        name: shards.assemble([getattr(run, name) for run in runs])
        for name in ("initial", "gradients", "final")
    }
    return replace(runs[0], **whole, logged=runs[-1].logged)  # The last rank writes the log.


_oracles = {}


def oracle(case):
    """Stock Megatron on one rank."""
    if repr(case) not in _oracles:
        _oracles[repr(case)] = train(case, Parallel(stock=True))
    return _oracles[repr(case)]


def _oracle_with_other_rounding(case, seed):
    with OtherRounding(seed):
        return train_on_rank(case, Parallel(stock=True))


def reruns_of(case):
    """For a case with gradients that may be zero but for rounding, as with a single token."""
    return cache(lambda seed: gathered(run_on(1, _oracle_with_other_rounding, case, seed)))


def assert_same_training(run, expected, tolerance=2e-5, reruns=None):
    """Each tensor is measured against its own largest entry, or its change in `reruns_of`."""
    for name in ("losses", "gradient_norms", "logged"):
        torch.testing.assert_close(
            getattr(run, name), getattr(expected, name), rtol=tolerance, atol=0
        )
    assert run.initial and run.gradients and run.final
    assert_each_close(run.initial, expected.initial, tolerance=0, label="initial")
    for name in ("gradients", "final"):
        rerun = reruns and (lambda seed, name=name: getattr(reruns(seed), name))
        assert_each_close(getattr(run, name), getattr(expected, name), rerun, tolerance, name)


def gradient_error(run, expected):
    ours, theirs = (
        torch.cat([each.gradients[name].flatten() for name in expected.gradients])
        for each in (run, expected)
    )
    return ((ours - theirs).norm() / theirs.norm()).item()


def assert_matches_one_rank(case, parallel):
    run = train(case, parallel)
    assert_same_training(run, oracle(case))
    return run
