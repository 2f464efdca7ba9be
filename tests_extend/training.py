"""Trains a GPTModel with Megatron's own DDP, optimizer and schedule, and compares two such runs."""

import inspect
import os
import zlib
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial

import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core import dist_checkpointing, parallel_state
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.models.gpt.gpt_layer_specs import (
    get_gpt_layer_local_spec,
    get_gpt_layer_with_transformer_engine_spec,
)
from megatron.core.models.gpt.gpt_model import GPTModel
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer.module import Float16Module
from megatron.core.transformer.transformer_config import TransformerConfig

from mindspeed_tp.layers.sharded import ShardedLayer
from mindspeed_tp_patches import stock_megatron
from tests_extend import shards
from tests_extend.commons import assert_close, use_parallel
from tests_extend.ranks import run_on

LLAMA = {
    "normalization": "RMSNorm",
    "gated_linear_unit": True,
    "activation_func": F.silu,
    "add_bias_linear": False,
}
BF16 = {"bf16": True, "params_dtype": torch.bfloat16}
FP16 = {"fp16": True, "params_dtype": torch.float16}
_YARN = {
    "rotary_scaling_factor": 4.0,
    "original_max_position_embeddings": 8,
    "beta_fast": 32.0,
    "beta_slow": 1.0,
    "mscale": 1.0,
    "mscale_all_dim": 0.0,
    "correction_range_round_to_int": True,
}
FULL_RECOMPUTE = {
    "recompute_granularity": "full",
    "recompute_method": "uniform",
    "recompute_num_layers": 1,
}


@dataclass(frozen=True)
class Case:
    """A model and its data. By default nothing about it divides by 2, 3, 4 or 8."""

    heads: int = 9
    groups: int = 3
    hidden: int = 37
    head_size: int = 8
    ffn: int = 53
    vocabulary: int = 101
    layers: int = 2
    #: One microbatch of each length makes a step.
    lengths: tuple = (13,)
    batch: int = 2
    steps: int = 3
    mask: str | None = None
    frozen: str | None = None
    #: Draws each weight from its name, because stock's own draws depend on the pipeline size.
    named_weights: bool = False
    #: Cuts each microbatch into documents: "packed", "padded" (packed with gaps) or "apart".
    documents: str | None = None
    te_spec: bool = False
    config: dict = field(default_factory=dict)
    model: dict = field(default_factory=dict)
    optimizer: dict = field(default_factory=dict)

    def but(self, **changes):
        for name in ("config", "model", "optimizer"):
            changes[name] = getattr(self, name) | changes.get(name, {})
        return replace(self, **changes)


EVEN = Case(heads=8, groups=4, hidden=32, ffn=48, vocabulary=96, lengths=(12,))


@dataclass(frozen=True)
class Parallel:
    tp: int = 1
    dp: int = 1
    pp: int = 1
    #: Model chunks per pipeline stage.
    chunks: int | None = None
    sequence: bool = False
    stock: bool = False
    ddp: dict = field(default_factory=dict)
    environment: dict = field(default_factory=dict)

    @property
    def world_size(self):
        return self.tp * self.dp * self.pp


@dataclass
class Run:
    losses: list
    gradient_norms: list
    initial: dict
    gradients: dict
    final: dict
    unaligned: bool


def make_config(case, tp=1, sequence=False, **changes):
    settings = {
        "num_layers": case.layers,
        "hidden_size": case.hidden,
        "num_attention_heads": case.heads,
        "num_query_groups": case.groups,
        "kv_channels": case.head_size,
        "ffn_hidden_size": case.ffn,
        "hidden_dropout": 0.0,
        "attention_dropout": 0.0,
        "init_method_std": 0.2,  # ten times the usual, so that a wrong shard shows
        "use_cpu_initialization": True,
        "tensor_model_parallel_size": tp,
        "sequence_parallel": sequence,
        "transformer_impl": "local",
    }
    return TransformerConfig(**settings | case.config | changes)


def make_model(case, config, move=True, **options):
    spec = get_gpt_layer_local_spec(
        num_experts=config.num_moe_experts,
        moe_grouped_gemm=False,
        qk_layernorm=config.qk_layernorm,
        qk_l2_norm=config.qk_l2_norm,
        multi_latent_attention=config.multi_latent_attention,
        normalization=config.normalization,
    )
    if case.te_spec:
        spec = get_gpt_layer_with_transformer_engine_spec(qk_layernorm=config.qk_layernorm)
    options = {"position_embedding_type": "rope"} | case.model | options
    if options["position_embedding_type"] == "yarn":
        vars(config).update({f"yarn_{name}": value for name, value in _YARN.items()})
    model = GPTModel(config, spec, case.vocabulary, max(case.lengths), **options)
    return model.cuda() if move else model


def perturb(chunks, matrices=False):
    """Biases start at 0 and norms at 1, where a wrong shard would not show."""
    for name, parameter, dim, partition in shards.named_shards(chunks):
        if parameter.dim() == 1 or matrices:
            generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
            noise = torch.randn(shards.whole_shape(parameter, dim, partition), generator=generator)
            parameter.data *= parameter.dim() == 1
            parameter.data += 0.2 * shards.own_part(noise, dim, partition).to(parameter)


def make_batch(case, step, index):
    length = case.lengths[index % len(case.lengths)]
    generator = torch.Generator().manual_seed(1000 * step + index)
    text = torch.randint(case.vocabulary, (case.batch, length + 1), generator=generator)
    batch = {
        "input_ids": text[:, :-1],
        "labels": text[:, 1:],
        "position_ids": torch.arange(length).expand(case.batch, -1),
        "attention_mask": _make_mask(case, length, generator),
    }
    return {name: None if value is None else value.cuda() for name, value in batch.items()}


def _make_mask(case, length, generator):
    future = torch.ones(1, 1, length, length, dtype=torch.bool).triu(1)
    padding = torch.arange(length) < torch.arange(1, case.batch + 1)[:, None, None, None]
    return {
        None: None,
        "causal": future,
        "open": torch.zeros_like(future),
        "keys only": padding,
        "left padding": future | padding,  # its first queries see nothing at all
        "random": torch.rand(case.batch, 1, length, length, generator=generator) < 0.5,
        "per head": torch.rand(1, case.heads, length, length, generator=generator) < 0.7,
    }[case.mask]


def _document_lengths(length):
    return [size for size in (length // 2, 1, length - length // 2 - 1) if size]


def _packed(batch, gap):
    """The batch as documents in one row, each followed by `gap` tokens that the loss ignores."""
    lengths = _document_lengths(batch["labels"].size(1))
    ends, slots = (
        torch.tensor([0, *(n + extra for n in lengths)]).cumsum(0).int().cuda()
        for extra in (0, gap)
    )

    def spread(row):
        return torch.cat([F.pad(piece, (0, gap)) for piece in row.split(lengths, dim=1)], dim=1)

    packing = PackedSeqParams(
        qkv_format="thd",
        **dict.fromkeys(("cu_seqlens_q", "cu_seqlens_kv"), ends),
        **dict.fromkeys(("cu_seqlens_q_padded", "cu_seqlens_kv_padded"), slots if gap else None),
        **dict.fromkeys(("max_seqlen_q", "max_seqlen_kv"), max(lengths) + gap),
    )
    changes = {name: spread(batch[name]) for name in ("input_ids", "labels")}
    changes["position_ids"] = torch.cat([torch.arange(n + gap) for n in lengths])[None].cuda()
    return batch | changes | {"packed_seq_params": packing}, spread(
        torch.ones_like(batch["labels"])
    ).bool()


def _forward_step(case, batches, model):
    batch, counted = next(batches), ...
    if case.documents == "apart":
        lengths = _document_lengths(batch["labels"].size(1))
        pieces = zip(
            *(batch[name].split(lengths, 1) for name in ("input_ids", "labels")), strict=True
        )
        output = torch.cat(
            [
                model(ids, batch["position_ids"][:, : ids.size(1)], None, labels=y)
                for ids, y in pieces
            ],
            1,
        )
    else:
        if case.documents:
            batch, counted = _packed(batch, gap=2 if case.documents == "padded" else 0)
        output = model(**batch)

    def loss_function(token_losses):
        losses = token_losses[counted].float()
        report = {"loss": losses.mean().detach()}
        if case.config.get("calculate_per_token_loss"):
            return losses.sum(), torch.tensor(losses.numel(), dtype=torch.int).cuda(), report
        return losses.mean(), report

    return output, loss_function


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
    optimizer = get_megatron_optimizer(OptimizerConfig(**settings | optimizer_options), chunks)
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
            pre_process=(stage, chunk) == (0, 0),
            post_process=(stage, chunk) == (parallel.pp - 1, count - 1),
            vp_stage=chunk if parallel.chunks else None,
        )
        for chunk in range(count)
    ]


class Trainer:
    def __init__(self, case, parallel, seed=1234):
        self.case, self.parallel = case, parallel
        interleaving = {"virtual_pipeline_model_parallel_size": parallel.chunks}
        use_parallel(parallel.tp, parallel.pp, seed, **interleaving if parallel.chunks else {})
        config = make_config(
            case,
            parallel.tp,
            parallel.sequence,
            pipeline_model_parallel_size=parallel.pp,
            pipeline_dtype=case.config.get("params_dtype", torch.float32),
            deallocate_pipeline_outputs=True,
            variable_seq_lengths=parallel.pp > 1 and len(set(case.lengths)) > 1,
            moe_token_dispatcher_type="alltoall",  # the default rejects variable lengths
            overlap_p2p_comm=bool(parallel.chunks),
            batch_p2p_comm=not parallel.chunks,
            finalize_model_grads_func=finalize_model_grads,
            **interleaving,
        )
        models = _stage_models(case, config, parallel)
        perturb(models, matrices=case.named_weights)
        for name, parameter in (each for model in models for each in model.named_parameters()):
            parameter.requires_grad = case.frozen is None or case.frozen in name
        self.chunks, self.optimizer = wrap_and_optimize(
            config, models, parallel.ddp, case.optimizer
        )

    def backward(self, step):
        """Leaves the step's gradients in place, and returns its loss."""
        case, dp = self.case, self.parallel.dp
        indices = range(parallel_state.get_data_parallel_rank(), len(case.lengths), dp)
        self.optimizer.zero_grad()
        for chunk in self.chunks:
            chunk.zero_grad_buffer()
        reports = get_forward_backward_func()(
            forward_step_func=partial(_forward_step, case),
            data_iterator=[map(partial(make_batch, case, step), indices) for _ in self.chunks],
            model=self.chunks,
            num_microbatches=len(indices),
            seq_length=case.lengths[0],
            micro_batch_size=case.batch,
        )
        loss = sum((report["loss"] for report in reports), torch.zeros(()).cuda()) / len(
            case.lengths
        )
        dist.all_reduce(loss, group=parallel_state.get_pipeline_model_parallel_group())
        dist.all_reduce(loss, group=parallel_state.get_data_parallel_group())
        return loss.item()

    def update(self):
        succeeded, gradient_norm, _ = self.optimizer.step()
        assert succeeded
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


def _train_on_rank(case, parallel):
    os.environ.update(parallel.environment)
    # Without Apex, stock has no norm for sequence parallelism, so that one patch stays.
    kept = ["norm"] if parallel.sequence else []
    with stock_megatron(*kept) if parallel.stock else nullcontext():
        trainer = Trainer(case, parallel)
        unaligned = any(isinstance(part, ShardedLayer) for part in trainer.chunks[0].modules())
        run = Run([], [], shards.snapshot(trainer.chunks), [], None, unaligned)
        for step in range(case.steps):
            run.losses.append(trainer.backward(step))
            # The distributed optimizer leaves each rank only a slice of the reduced gradients.
            if step == 0 and not parallel.ddp.get("use_distributed_optimizer"):
                run.gradients = shards.snapshot(
                    trainer.chunks, lambda p: getattr(p, "main_grad", None)
                )
            run.gradient_norms.append(trainer.update())
        run.final = trainer.snapshot()
        return run


def train(case, parallel):
    runs = run_on(parallel.world_size, _train_on_rank, case, parallel)
    for run in runs:
        assert (run.losses, run.gradient_norms) == (runs[0].losses, runs[0].gradient_norms)
    whole = {
        name: shards.assemble([getattr(run, name) for run in runs])
        for name in ("initial", "gradients", "final")
    }
    return replace(runs[0], **whole)


_oracles = {}


def oracle(case):
    """Stock Megatron on one rank."""
    if repr(case) not in _oracles:
        _oracles[repr(case)] = train(case, Parallel(stock=True))
    return _oracles[repr(case)]


def assert_same_training(run, expected, tolerance=2e-5):
    for name in ("losses", "gradient_norms"):
        torch.testing.assert_close(
            getattr(run, name), getattr(expected, name), rtol=tolerance, atol=0
        )
    for name, allowed in (("initial", 0), ("gradients", tolerance), ("final", tolerance)):
        ours, theirs = getattr(run, name), getattr(expected, name)
        assert ours.keys() == theirs.keys() or (name, ours) == ("gradients", {})
        for key in ours:
            assert_close(ours[key], theirs[key], allowed, f"{name} {key}")


def assert_matches_one_rank(case, parallel):
    run = train(case, parallel)
    assert_same_training(run, oracle(case))
    return run
